#include "cli/command.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/connection.hpp"
#include "cli/train/sharing_flags.hpp"
#include "cli/train/trainer.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli {
namespace train {
namespace {

struct Outcome {
  std::int64_t parameters = 0;
  double seconds = 0;  ///< Of the epochs alone, without start-up and the test.
  Score last_epoch;
  Score test;
  bool replicas_equal = false;
  SharerStats stats;
};

Outcome train_and_test(Trainer& trainer, const Settings& settings, const Job& job) {
  const std::int64_t epochs = settings.epochs;
  Outcome outcome{.parameters = trainer.parameters()};
  const auto start = std::chrono::steady_clock::now();
  for (std::int64_t epoch = 1; epoch <= epochs; ++epoch) {
    outcome.last_epoch = trainer.train_epoch();
    outcome.seconds = Seconds(std::chrono::steady_clock::now() - start).count();
    if (!std::isfinite(outcome.last_epoch.loss)) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("training diverged in epoch {}; {} may help", epoch,
                              settings.sharing.nd4j ? "a lower threshold" : "more --bits"));
    }
    job.note(fmt::format("epoch {:>{}}/{}  loss {:.4f}  training accuracy {:.4f}  {:.1f} s", epoch,
                         fmt::formatted_size("{}", epochs), epochs, outcome.last_epoch.loss,
                         outcome.last_epoch.accuracy, outcome.seconds));
  }
  outcome.test = trainer.test();
  outcome.replicas_equal = trainer.replicas_equal();
  outcome.stats = trainer.sharer_stats();
  return outcome;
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
            "mpirun -np 2 gradwire train --codec nd4j"};
  }

  void declare(Flags& flags) override {
    placement_.declare(flags);
    sharing_.declare(flags);
    flags.choice("--optimizer", optimizer_, {"sgd", "adamw"}, "SGD with momentum, or AdamW");
    flags.integer("--epochs", settings_.epochs, 1, 1'000'000, "Passes over the training set");
    flags.integer("--seed", settings_.seed, 0, INT64_MAX, "Decides the first weights and the batches");
    flags.text("--data", "DIR", data_, "The four idx files, with or without .gz");
  }

  void check_flags() const override { static_cast<void>(sharing_.options()); }

  void run(Job& job, Report& report) override {
    job.require_same("--optimizer", optimizer_);
    job.require_same("--epochs", std::to_string(settings_.epochs));
    job.require_same("--seed", std::to_string(settings_.seed));
    const Dataset data = load_dataset(data_);
    job.require_same("the checksum of --data", fmt::format("{:08x}", data.checksum()));

    const Connection connection = connect(job, placement_);
    settings_.optimizer = optimizer_ == "sgd" ? Optimizer::Kind::sgd : Optimizer::Kind::adamw;
    settings_.sharing = sharing_.options();
    settings_.sharing.threads = connection.threads;
    linalg::set_cpu_threads(connection.threads);
    const auto trainer = std::make_shared<Trainer>(connection.transport, data, settings_);
    job.keep(trainer);

    job.note(fmt::format("training with {}: {}", exchange_summary(), connection.summary()));
    const Outcome outcome = train_and_test(*trainer, settings_, job);
    write_json(outcome, connection, report.json());
    write_facts(outcome, connection, report);
  }

 private:
  [[nodiscard]] bool is_dense() const { return settings_.sharing.exchange == Exchange::dense; }

  [[nodiscard]] std::string exchange_summary() const {
    const double bits = settings_.sharing.bits;
    if (is_dense()) return "dense";
    if (const auto& nd4j = settings_.sharing.nd4j) {
      return fmt::format("nd4j updates under the {} policy", name_of(nd4j->policy));
    }
    return fmt::format("{} at {} bit{}", name_of(settings_.sharing.exchange), bits, bits == 1 ? "" : "s");
  }

  void write_json(const Outcome& outcome, const Connection& connection, Json& json) const {
    const SharerStats& stats = outcome.stats;
    json["accuracy"] = outcome.test.accuracy;
    json["bytes_sent"] = stats.bytes_sent;
    json["dense_bytes"] = stats.dense_bytes;
    json["seconds"] = outcome.seconds;
    json["replicas_equal"] = outcome.replicas_equal;
    json["loss"] = outcome.test.loss;
    json["parameters"] = outcome.parameters;
    json["steps"] = stats.steps;
    json["exchange"] = name_of(settings_.sharing.exchange);
    json["bits"] = is_dense() ? 32.0 : settings_.sharing.bits;
    json["codec"] = settings_.sharing.nd4j ? "nd4j" : "native";
    if (const auto& nd4j = settings_.sharing.nd4j) {
      json["bits"] = nullptr;
      json["policy"] = name_of(nd4j->policy);
      json["threshold"] = stats.nd4j.threshold;
      json["bitmap_steps"] = stats.nd4j.bitmap_steps;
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
    report.add_facts({
        {"model", fmt::format("MLP {}, {} parameters", fmt::join(Mlp::widths, "-"), outcome.parameters)},
        {"training", fmt::format("{}, {} steps of {} images", optimizer_, stats.steps, global_batch)},
        {"ranks", connection.summary()},
        {"exchange",
         fmt::format("{}, {:.3g}% of elements sent", exchange_summary(), 100 * stats.codec.density)},
        {"test accuracy", fmt::format("{:.4f} (loss {:.4f})", outcome.test.accuracy, outcome.test.loss)},
        {"sent per rank", is_dense() ? format_bytes(stats.bytes_sent) : traffic_of(stats)},
        {"time", fmt::format("{:.1f} s (encode {:.2f}, exchange {:.2f}, decode {:.2f})", outcome.seconds,
                             stats.encode_seconds, stats.exchange_seconds, stats.decode_seconds)},
        {"replicas equal", outcome.replicas_equal ? "yes" : "NO"},
    });
  }

  Placement placement_;
  SharingFlags sharing_;
  Settings settings_;
  std::string optimizer_ = "adamw";
  std::string data_ = packaged_data;
};

}  // namespace
}  // namespace train

std::unique_ptr<Command> make_train_command() { return std::make_unique<train::TrainCommand>(); }

}  // namespace gradwire::cli
