#include "cli/command.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/plan/model.hpp"
#include "cli/sharing_report.hpp"
#include "cli/units.hpp"

namespace gradwire::cli {
namespace plan {
namespace {

constexpr std::int64_t most_parameters = 10'000'000'000'000;
constexpr std::int64_t most_ranks = 1 << 16;

std::string label_of(const Prediction& row) {
  return fmt::format("{} at {}", name_of(row.route.exchange), counted(row.bits, "bit"));
}

class Plan final : public Tool {
 public:
  [[nodiscard]] Help help() const override {
    return {"plan", "Predict the step time of each exchange and budget on a cluster",
            "gradwire plan --parameters 124M --ranks 16 --link 10gbit --step-ms 130\n"
            "gradwire plan --parameters 7B --ranks 2048 --ranks-per-node 8 --link 100gbit --step-ms 900"};
  }

  void declare(Flags& flags) override {
    flags.integer("--parameters", parameters_, 1, most_parameters,
                  "The model's size, such as 124M, 7B or 2^24 (required)");
    flags.integer("--ranks", ranks_, 1, most_ranks, "In all (required)");
    flags.text("--link", "RATE", link_, "Each node's link, such as 10gbit (required)");
    flags.number("--step-ms", step_ms_, 0, 1e9, "A step without any exchange (required)");
    flags.integer("--ranks-per-node", ranks_per_node_, 1, most_ranks, "Ranks that share a link");
    flags.text("--node-link", "RATE", node_link_,
               "Each rank's link inside its node [default: 2000gbit, and 15gbit for cpu]");
    flags.number("--latency-us", latency_us_, 0, 1e7, "One way between nodes");
    flags.number("--overlap", overlap_, 0, 1, "The share of a step during which gradients can travel");
    flags.choice("--device", device_, {"cuda", "cpu"}, "An H100 over NCCL, or one core over MPI");
    flags.number("--codec-ms", codec_ms_, 1e-3, 1e9,
                 "Your device's encode + decode, from the gather row of `bench exchange` on 2 ranks");
    flags.number("--bits", bits_, min_bits, max_bits, "Only this budget [default: 0.25, 0.5, 1 and 2]");
  }

  void check_flags() const override { static_cast<void>(setup()); }

  void run_alone(Report& report) override {
    const Setup given = setup();
    const Model model(given);
    const Route automatic = model.route(Exchange::automatic, judged_bits());
    std::vector<Prediction> rows{model.predict(Exchange::dense, judged_bits())};
    for (const Exchange exchange : {Exchange::gather, Exchange::sharded, Exchange::two_level}) {
      if (given.ranks == 1) break;
      for (const double bits : bits_ ? std::vector{*bits_} : std::vector{2.0, 1.0, 0.5, 0.25}) {
        Prediction row = model.predict(exchange, bits);
        if (row.route.exchange != exchange) break;
        rows.push_back(std::move(row));
      }
    }
    report_rows(given, rows, report);
    report_verdict(rows, automatic, report);
  }

 private:
  [[nodiscard]] Setup setup() const {
    if (!parameters_ || !ranks_ || link_.empty() || !step_ms_) {
      refuse("--parameters, --ranks, --link and --step-ms are all required");
    }
    const bool cuda = device_ == "cuda";
    const double usual_node_link = cuda ? 2000e9 : 15e9;
    return {.parameters = *parameters_,
            .ranks = *ranks_,
            .ranks_per_node = ranks_per_node_,
            .cuda = cuda,
            .link = read_rate("--link", link_),
            .node_link = node_link_.empty() ? usual_node_link : read_rate("--node-link", node_link_),
            .latency_ms = latency_us_ / 1000,
            .step_ms = *step_ms_,
            .overlap = overlap_,
            .codec_ms = codec_ms_};
  }

  /// A smaller budget is always faster, but costs quality, which this model knows nothing of.
  [[nodiscard]] double judged_bits() const { return bits_.value_or(SharerOptions{}.bits); }

  void report_rows(const Setup& given, const std::vector<Prediction>& rows, Report& report) const {
    Json& json = report.json();
    json = {{"parameters", given.parameters},
            {"ranks", given.ranks},
            {"ranks_per_node", given.ranks_per_node},
            {"link_bits_per_s", given.link},
            {"device", device_}};
    std::vector<Row> table;
    for (const Prediction& row : rows) {
      const double speedup = rows.front().step_ms / row.step_ms;
      Json entry;
      describe(row.route, entry);
      entry.update({{"bits", row.bits},
                    {"bytes_sent", row.route.bytes_sent},
                    {"in_node_bytes", row.route.in_node_bytes},
                    {"local_ms", row.local_ms},
                    {"network_ms", row.network_ms},
                    {"ms", row.ms()},
                    {"step_ms", row.step_ms},
                    {"speedup", speedup}});
      json["rows"].push_back(std::move(entry));
      Row& cells = table.emplace_back(
          Row{summary_of(row.route), fmt::format("{}", row.bits), format_bytes(row.route.bytes_sent)});
      for (const double figure : {row.local_ms, row.network_ms, row.ms(), row.step_ms, speedup}) {
        cells.push_back(fmt::format("{:.2f}", figure));
      }
    }
    report.add_table(
        {"exchange", "bits", "sent", "local ms", "network ms", "exchange ms", "step ms", "speed-up"},
        std::move(table));
  }

  /// The first row is dense.
  void report_verdict(const std::vector<Prediction>& rows, const Route& automatic, Report& report) const {
    // Rounding is not worth a gain that is smaller than this model's error.
    constexpr double least_gain = 1.02;
    const Prediction& dense = rows.front();
    const Prediction* rival = nullptr;
    for (const Prediction& row : rows) {
      if (row.bits == judged_bits() && (rival == nullptr || row.step_ms < rival->step_ms)) rival = &row;
    }
    const bool dense_wins = rival == nullptr || dense.step_ms < least_gain * rival->step_ms;
    std::string verdict = "dense wins: one rank sends nothing";
    if (rival != nullptr && dense_wins) {
      verdict = fmt::format("dense wins: it is exact, and its step takes {:.2f} ms where {} takes {:.2f}",
                            dense.step_ms, label_of(*rival), rival->step_ms);
    } else if (rival != nullptr) {
      verdict = fmt::format("{} wins: a step is {:.2f} times as fast as with dense", label_of(*rival),
                            dense.step_ms / rival->step_ms);
    }
    report.json().update({{"best", name_of((dense_wins ? dense : *rival).route.exchange)},
                          {"dense_wins", dense_wins},
                          {"verdict", verdict},
                          {"auto", name_of(automatic.exchange)},
                          {"notice", text_or_null(automatic.notice)}});
    std::vector<Row> facts{{"verdict", verdict}, {"auto", summary_of(automatic) + ", which sends least"}};
    if (!automatic.notice.empty()) facts.push_back({"notice", automatic.notice});
    report.add_facts(facts);
  }

  std::optional<std::int64_t> parameters_;
  std::optional<std::int64_t> ranks_;
  std::string link_;
  std::optional<double> step_ms_;
  std::int64_t ranks_per_node_ = 1;
  std::string node_link_;
  double latency_us_ = 50;
  double overlap_ = 0.65;
  std::string device_ = "cuda";
  std::optional<double> codec_ms_;
  std::optional<double> bits_;
};

}  // namespace
}  // namespace plan

std::unique_ptr<Command> make_plan_command() { return std::make_unique<plan::Plan>(); }

}  // namespace gradwire::cli
