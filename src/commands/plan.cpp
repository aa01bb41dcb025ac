#include "commands/plan.hpp"

#include "commands/units.hpp"
#include "core/fail.hpp"

namespace gradwire::commands {
namespace {

constexpr std::int64_t most_parameters = 10'000'000'000'000;
constexpr std::int64_t most_ranks = 1 << 16;

template <class Target>
Flag count_flag(const char* name, Target& target, std::int64_t high, const std::string& help) {
  return {name, "N", help, false,
          [&target, high](const std::string& text) { target = read_count_in(text, 1, high); }};
}

template <class Target>
Flag number_flag(const char* name, Target& target, double low, double high, const std::string& help) {
  return {name, "X", help, false,
          [&target, low, high](const std::string& text) { target = read_number_in(text, low, high); }};
}

Flag rate_flag(const char* name, std::optional<std::string>& target, const char* help) {
  return {name, "RATE", help, false, [&target](const std::string& text) { target = text; }};
}

std::string with_default(const char* help, double value) {
  return concat(help, " [default: ", format_number(value), "]");
}

std::string label_of(const Prediction& row) {
  return concat(name_of(row.route.exchange), " at ", counted(row.bits, "bit"));
}

/// The first row is dense.
void add_rows(const std::vector<Prediction>& rows, Answer& answer) {
  answer.table = {
      {"exchange", "bits", "sent", "memory", "local ms", "network ms", "exchange ms", "step ms", "speed-up"}};
  for (int index = 0; const Prediction& row : rows) {
    const double speedup = rows.front().step_ms / row.step_ms;
    const std::string pointer = concat("/rows/", index++);
    add_fields(answer.fields, pointer, fields_of(row.route));
    add_fields(answer.fields, pointer,
               {{"/bits", row.bits},
                {"/bytes_sent", row.route.bytes_sent},
                {"/in_node_bytes", row.route.in_node_bytes},
                {"/memory_bytes", row.memory_bytes},
                {"/local_ms", row.local_ms},
                {"/network_ms", row.network_ms},
                {"/ms", row.ms()},
                {"/step_ms", row.step_ms},
                {"/speedup", speedup}});
    Row& cells =
        answer.table.emplace_back(Row{summary_of(row.route), format_number(row.bits),
                                      format_bytes(row.route.bytes_sent), format_bytes(row.memory_bytes)});
    for (const double figure : {row.local_ms, row.network_ms, row.ms(), row.step_ms, speedup}) {
      cells.push_back(format_hundredths(figure));
    }
  }
}

/// The first row is dense. Its rival is the fastest row at `bits`.
void add_verdict(const std::vector<Prediction>& rows, double bits, const Route& automatic, Answer& answer) {
  // Rounding is not worth a gain that is smaller than this model's error.
  constexpr double least_gain = 1.02;
  const Prediction& dense = rows.front();
  const Prediction* rival = nullptr;
  for (const Prediction& row : rows) {
    if (row.bits == bits && (rival == nullptr || row.step_ms < rival->step_ms)) rival = &row;
  }
  const bool dense_wins = rival == nullptr || dense.step_ms < least_gain * rival->step_ms;
  std::string verdict = "dense wins: one rank sends nothing";
  if (rival != nullptr && dense_wins) {
    verdict = concat("dense wins: it is exact, and its step takes ", format_hundredths(dense.step_ms),
                     " ms where ", label_of(*rival), " takes ", format_hundredths(rival->step_ms));
  } else if (rival != nullptr) {
    verdict = concat(label_of(*rival), " wins: a step is ", format_hundredths(dense.step_ms / rival->step_ms),
                     " times as fast as with dense");
  }
  add_fields(answer.fields, "",
             {{"/best", std::string(name_of((dense_wins ? dense : *rival).route.exchange))},
              {"/dense_wins", dense_wins},
              {"/verdict", verdict},
              {"/auto", std::string(name_of(automatic.exchange))},
              {"/notice", unless_empty(automatic.notice)}});
  answer.facts = {{"verdict", verdict}, {"auto", summary_of(automatic) + ", which sends least"}};
  if (!automatic.notice.empty()) answer.facts.push_back({"notice", automatic.notice});
}

}  // namespace

Help Plan::help() {
  return {"plan", "Predict the step time of each exchange and budget on a cluster",
          "gradwire plan --parameters 124M --ranks 16 --link 10gbit --step-ms 130\n"
          "gradwire plan --parameters 7B --ranks 2048 --ranks-per-node 8 --link 100gbit --step-ms 900"};
}

std::vector<Flag> Plan::flags() {
  return {
      count_flag("--parameters", parameters_, most_parameters,
                 "The model's size, such as 124M, 7B or 2^24 (required)"),
      count_flag("--ranks", ranks_, most_ranks, "In all (required)"),
      rate_flag("--link", link_, "Each node's link, such as 10gbit (required)"),
      number_flag("--step-ms", step_ms_, 0, 1e9, "A step without any exchange (required)"),
      count_flag("--ranks-per-node", ranks_per_node_, most_ranks, "Ranks that share a link [default: 1]"),
      rate_flag("--node-link", node_link_,
                "Each rank's link inside its node [default: 2000gbit, and 15gbit for cpu]"),
      number_flag("--latency-us", latency_us_, 0, 1e7, with_default("One way between nodes", latency_us_)),
      number_flag("--overlap", overlap_, 0, 1,
                  with_default("The share of a step during which gradients can travel", overlap_)),
      {"--device", "cuda|cpu", "An H100 over NCCL, or one core over MPI [default: cuda]", false,
       [this](const std::string& text) { cuda_ = read_choice(text, {"cuda", "cpu"}) == 0; }},
      number_flag("--codec-ms", codec_ms_, 1e-3, 1e9,
                  "Your device's local work for gather on 2 ranks, as `bench step` gives it"),
      number_flag("--bits", bits_, min_bits, max_bits, "Only this budget [default: 0.25, 0.5, 1 and 2]"),
      {"--shaping", "", "Count the time, bytes and memory of shaping [default]", false,
       [this](const std::string&) { shaping_ = true; }},
      {"--no-shaping", "", "Count them without it", false, [this](const std::string&) { shaping_ = false; }}};
}

Setup Plan::setup() const {
  if (!parameters_ || !ranks_ || !link_ || !step_ms_) {
    fail(ErrorCode::invalid_argument, "--parameters, --ranks, --link and --step-ms are all required");
  }
  const double usual_node_link = cuda_ ? 2000e9 : 15e9;
  return {.parameters = *parameters_,
          .ranks = *ranks_,
          .ranks_per_node = ranks_per_node_,
          .cuda = cuda_,
          .shaping = shaping_,
          .link = read_rate("--link", *link_),
          .node_link = node_link_ ? read_rate("--node-link", *node_link_) : usual_node_link,
          .latency_ms = latency_us_ / 1000,
          .step_ms = *step_ms_,
          .overlap = overlap_,
          .codec_ms = codec_ms_};
}

Answer Plan::answer() const {
  const Setup given = setup();
  const Model model(given);
  // A smaller budget is always faster, but costs quality, which this model knows nothing of.
  const double judged_bits = bits_.value_or(SharerOptions{}.bits);
  std::vector<Prediction> rows{model.predict(Exchange::dense, judged_bits)};
  for (const Exchange exchange : {Exchange::gather, Exchange::sharded, Exchange::two_level}) {
    if (given.ranks == 1) break;
    for (const double bits : bits_ ? std::vector{*bits_} : std::vector{2.0, 1.0, 0.5, 0.25}) {
      Prediction row = model.predict(exchange, bits);
      if (row.route.exchange != exchange) break;
      rows.push_back(std::move(row));
    }
  }
  Answer answer{.fields = {{"/parameters", given.parameters},
                           {"/ranks", given.ranks},
                           {"/ranks_per_node", given.ranks_per_node},
                           {"/link_bits_per_s", given.link},
                           {"/device", std::string(given.cuda ? "cuda" : "cpu")}}};
  add_rows(rows, answer);
  add_verdict(rows, judged_bits, model.route(Exchange::automatic, judged_bits), answer);
  return answer;
}

}  // namespace gradwire::commands
