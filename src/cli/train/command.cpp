#include "cli/command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/connection.hpp"
#include "cli/host.hpp"
#include "cli/sharing_report.hpp"
#include "cli/train/epochs.hpp"
#include "cli/train/sharing_flags.hpp"
#include "cli/train/trainer.hpp"
#include "cli/units.hpp"

namespace gradwire::cli {
namespace train {
namespace {

struct Outcome {
  std::optional<Origin> origin;
  Score test;
  bool replicas_equal = false;
  std::string weights_digest;
  SharerStats stats;
  Route route;
  Budget budget;
  std::int64_t parameters = 0;
  double seconds = 0;  ///< The epochs' time, without start-up, checkpoints and the test.
};

Outcome train_and_test(Trainer& trainer, Job& job, const std::filesystem::path& checkpoint) {
  return {.origin = run_epochs(trainer, job, checkpoint),
          .test = trainer.test(),
          .replicas_equal = trainer.replicas_equal(),
          .weights_digest = trainer.weights_digest(),
          .stats = trainer.sharer_stats(),
          .route = trainer.route(),
          .budget = trainer.budget(),
          .parameters = trainer.parameters(),
          .seconds = trainer.seconds()};
}

std::string traffic_of(const SharerStats& stats) {
  if (stats.bytes_sent == 0) return "nothing: there is one rank";
  return fmt::format("{}, against {} dense: a saving of {:.1f}x", format_bytes(stats.bytes_sent),
                     format_bytes(stats.dense_bytes),
                     static_cast<double>(stats.dense_bytes) / static_cast<double>(stats.bytes_sent));
}

class TrainCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"train", "Train an MLP on Fashion-MNIST, with each batch split over the ranks",
            "mpirun -np 2 gradwire train\n"
            "mpirun -np 2 gradwire train --exchange dense --optimizer sgd --json\n"
            "mpirun -np 8 gradwire train --checkpoint run1 --timeout 60\n"
            "mpirun -np 2 gradwire train --codec nd4j"};
  }

  void declare(Flags& flags) override {
    placement_.declare(flags);
    sharing_.declare(flags);
    flags.choice("--optimizer", optimizer_, {"sgd", "adamw"}, "SGD with momentum, or AdamW");
    flags.integer("--epochs", settings_.epochs, 1, 1'000'000, "Passes over the training set");
    flags.integer("--seed", settings_.seed, 0, INT64_MAX, "Decides the first weights and the batches");
    flags.text("--data", "DIR", data_, "The four idx files, with or without .gz");
    flags.text("--checkpoint", "DIR", checkpoint_,
               "Save here each epoch and on SIGTERM or Ctrl-C, and resume from here");
  }

  void check_flags() const override { static_cast<void>(sharing_.options()); }

  void run(Job& job, Report& report) override {
    const Dataset data = load_dataset(data_);
    settings_.named = {{"--optimizer", optimizer_},
                       {"--seed", std::to_string(settings_.seed)},
                       {"the checksum of --data", fmt::format("{:08x}", data.checksum())}};
    for (const NamedSetting& setting : settings_.named) job.require_same(setting.name, setting.value);
    job.require_same("--epochs", std::to_string(settings_.epochs));
    job.require_same("--checkpoint", checkpoint_.empty() ? "" : "a directory");

    const Connection connection = connect(job, placement_);
    settings_.optimizer = optimizer_ == "sgd" ? Optimizer::Kind::sgd : Optimizer::Kind::adamw;
    settings_.sharing = connection.place(sharing_.options());
    linalg::set_cpu_threads(connection.threads);
    const auto trainer = std::make_shared<Trainer>(connection.transport, data, settings_);
    job.keep(trainer);
    require_room_for_blas();

    job.note(fmt::format("training with {}: {}", exchange_summary(trainer->route(), trainer->budget()),
                         connection.summary()));
    job.note(trainer->route().notice);
    const Outcome outcome = train_and_test(*trainer, job, checkpoint_);
    write_json(outcome, connection, report.json());
    write_facts(outcome, connection, report);
  }

 private:
  [[nodiscard]] std::string exchange_summary(const Route& route, const Budget& budget) const {
    if (route.exchange == Exchange::dense) return "dense";
    if (const auto& nd4j = settings_.sharing.nd4j) {
      return fmt::format("nd4j updates under the {} policy", name_of(nd4j->policy));
    }
    return fmt::format("{} at {}{}", summary_of(route), counted(budget.bits, "bit"),
                       budget.measuring ? ", on trial" : "");
  }

  void write_json(const Outcome& outcome, const Connection& connection, Json& json) const {
    const SharerStats& stats = outcome.stats;
    json["accuracy"] = outcome.test.accuracy;
    json["bytes_sent"] = stats.bytes_sent;
    json["in_node_bytes"] = stats.in_node_bytes;
    json["dense_bytes"] = stats.dense_bytes;
    json["seconds"] = outcome.seconds;
    json["replicas_equal"] = outcome.replicas_equal;
    json["weights_digest"] = outcome.weights_digest;
    json["loss"] = outcome.test.loss;
    json["parameters"] = outcome.parameters;
    json["steps"] = stats.steps;
    json["resumed"] = nullptr;
    if (const auto& origin = outcome.origin) {
      json["resumed"] = {{"ranks", origin->ranks}, {"exact", origin->exact}, {"steps", origin->steps}};
    }
    describe(outcome.route, json);
    describe(outcome.budget, json);
    json["codec"] = settings_.sharing.nd4j ? "nd4j" : "native";
    if (const auto& nd4j = settings_.sharing.nd4j) {
      json["bits"] = nullptr;
      json["policy"] = name_of(nd4j->policy);
      json["nd4j_threshold"] = stats.nd4j_threshold;
      json["nd4j_bitmap_steps"] = stats.nd4j_bitmap_steps;
    }
    json["optimizer"] = optimizer_;
    connection.describe(json);
    json["density"] = stats.codec.density;
    json["residual_norm"] = stats.codec.residual_norm;
    json["dropped_norm"] = stats.codec.dropped_norm;
    json["deferred_tiles"] = stats.codec.deferred_tiles;
    json["guard_clips"] = stats.codec.guard_clips;
    json["encode_seconds"] = stats.encode_seconds;
    json["exchange_seconds"] = stats.exchange_seconds;
    json["decode_seconds"] = stats.decode_seconds;
  }

  void write_facts(const Outcome& outcome, const Connection& connection, Report& report) const {
    const SharerStats& stats = outcome.stats;
    const bool dense = outcome.route.exchange == Exchange::dense;
    report.add_facts({
        {"model", fmt::format("MLP {}, {} parameters", fmt::join(Mlp::widths, "-"), outcome.parameters)},
        {"training", fmt::format("{}, {} steps of {} images", optimizer_, stats.steps, global_batch)},
        {"ranks", connection.summary()},
        {"exchange", fmt::format("{}, {:.3g}% of elements sent",
                                 exchange_summary(outcome.route, outcome.budget), 100 * stats.codec.density)},
        {"test accuracy", fmt::format("{:.4f} (loss {:.4f})", outcome.test.accuracy, outcome.test.loss)},
        {"sent per rank",
         (dense ? format_bytes(stats.bytes_sent) : traffic_of(stats)) + in_node_remark(stats.in_node_bytes)},
        {"time", fmt::format("{:.1f} s (encode {:.2f}, exchange {:.2f}, decode {:.2f})", outcome.seconds,
                             stats.encode_seconds, stats.exchange_seconds, stats.decode_seconds)},
        {"replicas equal", outcome.replicas_equal ? "yes" : "NO"},
        {"weights digest", outcome.weights_digest},
    });
  }

  Placement placement_;
  SharingFlags sharing_;
  Settings settings_;
  std::string optimizer_ = "adamw";
  std::string data_ = packaged_data;
  std::string checkpoint_;
};

}  // namespace
}  // namespace train

std::unique_ptr<Command> make_train_command() { return std::make_unique<train::TrainCommand>(); }

}  // namespace gradwire::cli
