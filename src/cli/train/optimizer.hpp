#pragma once

#include <cstdint>

#include "gradwire/buffer.hpp"

namespace gradwire::cli::train {

/// SGD with momentum, or AdamW; both decay the weights apart from the gradient. The learning rate rises
/// linearly over the first tenth of the steps, and then falls linearly towards zero.
class Optimizer {
 public:
  enum class Kind : std::uint8_t { sgd, adamw };

  struct Recipe {
    double rate;     ///< At its peak.
    float momentum;  ///< AdamW's beta1.
    double decay;
  };

  Optimizer(Kind kind, bool shares_updates, View parameters, std::int64_t total_steps);

  /// Begins a step: replaces the gradients by what the step would take from the parameters, without decay.
  void make_updates(View gradients, Stream stream);

  /// Ends it: decays the parameters, and subtracts the updates.
  void apply(ConstView updates, Stream stream);

  /// With steps(), all that it remembers.
  [[nodiscard]] View moments() const { return moments_.view(); }
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  void set_steps(std::int64_t steps) { steps_ = steps; }

 private:
  [[nodiscard]] double rate() const;

  Kind kind_;
  Recipe recipe_;
  View parameters_;
  Buffer moments_;  ///< The first, and for AdamW then the second.
  std::int64_t total_steps_;
  std::int64_t steps_ = 0;
};

}  // namespace gradwire::cli::train
