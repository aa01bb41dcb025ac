#pragma once

#include <memory>
#include <vector>

#include "cli/train/kernels.hpp"
#include "cli/train/mlp.hpp"
#include "cli/train/optimizer.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli::train {

/// The examples of one step, over all ranks. Each rank needs at least one.
inline constexpr std::int64_t global_batch = 512;

/// The same on all ranks.
struct Settings {
  Optimizer::Kind optimizer = Optimizer::Kind::adamw;
  std::int64_t epochs = 10;
  std::int64_t seed = 1;
  SharerOptions sharing;  ///< With nd4j, each rank runs its own optimizer, and ranks share updates.
};

/// Means over examples.
struct Score {
  double loss = 0;
  double accuracy = 0;
};

/// One rank of data-parallel training. Every call but the two accessors is collective. With the dense
/// exchange, the number of ranks changes the result only through rounding.
class Trainer {
 public:
  Trainer(const std::shared_ptr<Transport>& transport, const Dataset& data, const Settings& settings);

  /// Shuffles, and takes every full batch. The score is of each batch before its step. Call it
  /// settings.epochs times.
  Score train_epoch();

  /// Scores the test set, which is split over the ranks.
  [[nodiscard]] Score test();

  /// Whether all ranks hold the same bits in every parameter.
  [[nodiscard]] bool replicas_equal();

  [[nodiscard]] SharerStats sharer_stats() { return sharer_.stats(stream_.get()); }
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
  void step(const Batch& batch);
  Mlp::Activations forward_and_loss(Workspace::Scope& scope, const Batch& batch);
  Score collect_score(std::int64_t examples);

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
};

}  // namespace gradwire::cli::train
