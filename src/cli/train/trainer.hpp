#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/train/kernels.hpp"
#include "cli/train/mlp.hpp"
#include "cli/train/optimizer.hpp"
#include "cli/train/state.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli::train {

/// The examples of one step, over all ranks. Each rank needs at least one.
inline constexpr std::int64_t global_batch = 512;

/// The same on all ranks.
struct Settings {
  Optimizer::Kind optimizer = Optimizer::Kind::adamw;
  std::int64_t epochs = 10;
  std::int64_t seed = 1;
  SharerOptions sharing;            ///< With nd4j, each rank runs its own optimizer, and ranks share updates.
  std::vector<NamedSetting> named;  ///< Saved in a checkpoint, which is refused under other values.
};

/// Means over examples.
struct Score {
  double loss = 0;
  double accuracy = 0;
};

/// The checkpoint that a run resumed from.
struct Origin {
  int ranks = 0;
  bool exact = false;  ///< See Resumed.
  std::int64_t steps = 0;
  std::int64_t epochs = 0;  ///< That were planned.
};

/// One rank of data-parallel training. Calls are collective unless they are const or say otherwise. With the
/// dense exchange, the number of ranks changes the result only through rounding.
class Trainer {
 public:
  Trainer(const std::shared_ptr<Transport>& transport, const Dataset& data, const Settings& settings);

  /// Takes the next full batch, after a shuffle if it begins an epoch. Call it until finished().
  void step();

  /// Local. Waits for the device to finish the steps so far.
  void synchronize() { sharer_.synchronize(stream_.get()); }

  /// The score of the batches since the last call, each before its step. There must have been one.
  [[nodiscard]] Score take_score();

  /// Scores the test set, which is split over the ranks. Call take_score first if there was a step.
  [[nodiscard]] Score test();

  /// Whether all ranks hold the same bits in every parameter.
  [[nodiscard]] bool replicas_equal();

  /// Between any two steps.
  void save(const std::filesystem::path& directory);

  /// Before the first step. Returns nothing if the directory has no checkpoint.
  [[nodiscard]] std::optional<Origin> load(const std::filesystem::path& directory);

  /// About the size of a rank's file.
  [[nodiscard]] std::int64_t checkpoint_bytes() const;

  /// Local. The CRC-32 of this rank's weights, in hexadecimal.
  [[nodiscard]] std::string weights_digest();

  /// Local. Like seconds(), it includes what came before a checkpoint that was loaded.
  [[nodiscard]] SharerStats sharer_stats() { return continued(earlier_, sharer_.stats(stream_.get())); }

  /// Spent in steps and their scores.
  [[nodiscard]] double seconds() const { return seconds_; }

  [[nodiscard]] std::int64_t steps() const { return optimizer_.steps(); }
  [[nodiscard]] std::int64_t total_steps() const { return settings_.epochs * steps_per_epoch_; }
  [[nodiscard]] bool finished() const { return steps() == total_steps(); }
  [[nodiscard]] bool between_epochs() const { return steps() % steps_per_epoch_ == 0; }

  /// The last step's epoch, counted from 1.
  [[nodiscard]] std::int64_t epoch() const { return (steps() + steps_per_epoch_ - 1) / steps_per_epoch_; }

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const Route& route() const { return sharer_.route(); }
  [[nodiscard]] const Budget& budget() const { return sharer_.budget(); }
  [[nodiscard]] std::int64_t parameters() const { return model_.parameters().size; }

 private:
  struct DeviceExamples {
    DeviceExamples(const Examples& examples, Device device);
    [[nodiscard]] Batch batch(std::int64_t first, std::int64_t rows) const;

    std::vector<std::int32_t> host_order;
    Buffer pixels;
    Buffer labels;
    Buffer order;
  };

  void shuffle();
  void backward_while_sharing(Workspace::Scope& scope, const Mlp::Activations& activations);
  Mlp::Activations forward_and_loss(Workspace::Scope& scope, const Batch& batch);
  Score collect_score(std::int64_t examples);
  std::vector<float> download(ConstView source);
  void restore(const State& state);

  Settings settings_;
  std::shared_ptr<Transport> transport_;
  Device device_;
  std::int64_t steps_per_epoch_;
  bool shares_updates_;
  OwnedStream stream_;
  linalg::Context context_;
  Workspace workspace_;
  DeviceExamples training_;
  DeviceExamples test_;
  Buffer tally_;
  Random random_;
  Mlp model_;
  Optimizer optimizer_;
  Sharer sharer_;
  std::vector<Bucket> buckets_;  ///< One for each layer, unless updates are shared.
  std::int64_t unscored_steps_ = 0;
  std::chrono::steady_clock::time_point first_unscored_;
  double seconds_ = 0;
  SharerStats earlier_;
};

}  // namespace gradwire::cli::train
