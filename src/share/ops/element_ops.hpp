#pragma once

// The element-wise work around the codec. The CPU and the GPU run the same functors.
//
// An operation maps a gradient's element, and its places among the flat values and the residuals, to its
// result. If it `reads`, it gets 0 in place of a magnitude of `limit_bits` or more, and the bucket is then
// not finite. It does not run while it `is_idle`.

#include <variant>

#include "share/ops/blend_ops.hpp"

namespace gradwire {

/// A gradient's element with its residual, which is left empty. `residuals` may be null.
GRADWIRE_HD float take_residual(float value, float* residuals, std::int64_t at, const StepStatus* status) {
  if (residuals == nullptr) return value;
  value += residuals[at] * status->loss_scale.value;
  residuals[at] = 0;
  return value;
}

/// Copies into the float32 array that is summed, and empties the residuals into it.
struct Flatten {
  static constexpr bool reads = true;
  static constexpr bool writes = false;
  StepStatus* status;
  native::Word limit_bits;
  float weight;
  float* flat;
  float* residuals;  ///< May be null.

  GRADWIRE_HD float operator()(float value, std::int64_t at, std::int64_t residual_at) const {
    return flat[at] = take_residual(value, residuals, residual_at, status) * weight;
  }
};

/// Copies the float32 sums back. If the bucket is not finite it gives NaN, and may count them as dropped.
struct Unflatten {
  static constexpr bool reads = false;
  static constexpr bool writes = true;
  const StepStatus* status;
  const float* flat;
  float* dropped;  ///< May be null.

  GRADWIRE_HD float operator()(float /*value*/, std::int64_t at, std::int64_t residual_at) const {
    if (status->not_finite == 0) return flat[at];
    if (dropped != nullptr) dropped[residual_at] += flat[at] * status->loss_scale.inverse;
    return float_of(nan_bits);
  }
};

/// Turns a gradient into its term of the mean, in place, and empties the residuals into it.
struct Weigh {
  static constexpr bool reads = true;
  static constexpr bool writes = true;
  static constexpr native::Word limit_bits = infinity_bits;
  StepStatus* status;
  float weight;
  float* residuals;  ///< May be null.

  GRADWIRE_HD float operator()(float value, std::int64_t /*at*/, std::int64_t residual_at) const {
    return take_residual(value, residuals, residual_at, status) * weight;
  }
};

/// If the bucket is not finite, it replaces the results by NaN, and may count them as dropped.
struct Withhold {
  static constexpr bool reads = true;
  static constexpr bool writes = true;
  static constexpr native::Word limit_bits = ~native::Word{0};  ///< No magnitude reaches it.
  StepStatus* status;
  float* dropped;  ///< May be null.

  [[nodiscard]] GRADWIRE_HD bool is_idle() const { return status->not_finite == 0; }

  GRADWIRE_HD float operator()(float value, std::int64_t /*at*/, std::int64_t residual_at) const {
    if (dropped != nullptr) dropped[residual_at] += value * status->loss_scale.inverse;
    return float_of(nan_bits);
  }
};

/// Only looks for elements that are not finite.
struct Scan {
  static constexpr bool reads = true;
  static constexpr bool writes = false;
  static constexpr native::Word limit_bits = native::overflow_bits;
  StepStatus* status;

  GRADWIRE_HD float operator()(float value, std::int64_t /*at*/, std::int64_t /*residual_at*/) const {
    return value;
  }
};

/// Adds an owner's own gradient, unrounded, to the sum of its peers' messages.
struct AddOwn {
  static constexpr bool reads = true;
  static constexpr bool writes = false;
  static constexpr native::Word limit_bits = native::overflow_bits;
  StepStatus* status;
  float* sums;

  GRADWIRE_HD float operator()(float value, std::int64_t at, std::int64_t /*residual_at*/) const {
    return sums[at] += value;
  }
};

/// Gives an owner the mean of its shard, and empties its residual there into it.
struct FinishShard {
  static constexpr bool reads = false;
  static constexpr bool writes = true;
  const StepStatus* status;
  float weight;
  const float* sums;
  float* residuals;
  float* dropped;  ///< May be null.

  GRADWIRE_HD float operator()(float /*value*/, std::int64_t at, std::int64_t residual_at) const {
    if (status->not_finite != 0) {
      if (dropped != nullptr) dropped[residual_at] += sums[at] * status->loss_scale.inverse;
      return float_of(nan_bits);
    }
    return take_residual(sums[at], residuals, residual_at, status) * weight;
  }
};

/// Adds the copies of a stripe that a rank received, which lie `stride` apart, to its own.
struct SumStripes {
  static constexpr bool reads = false;
  static constexpr bool writes = true;
  const float* own;
  const float* received;
  std::int64_t stride;
  int copies;

  GRADWIRE_HD float operator()(float /*value*/, std::int64_t at, std::int64_t /*residual_at*/) const {
    float sum = own[at];
    for (int peer = 0; peer < copies; ++peer) sum += received[(peer * stride) + at];
    return sum;
  }
};

/// Returns a result to the residual, unless a rollback already has.
struct GiveBack {
  static constexpr bool reads = true;
  static constexpr bool writes = false;
  static constexpr native::Word limit_bits = native::overflow_bits;
  StepStatus* status;  ///< A dummy that no step reads, since a value that is not finite is only left out.
  const StepStatus* last_step;
  const ResultUse* use;  ///< Null without rollback.
  float weight;
  float* residuals;

  GRADWIRE_HD float operator()(float value, std::int64_t /*at*/, std::int64_t residual_at) const {
    const bool undone = use != nullptr && use->undone;
    if (!undone) residuals[residual_at] += weight * value * last_step->loss_scale.inverse;
    return value;
  }
};

template <class Op>
GRADWIRE_HD bool is_idle(const Op& op) {
  if constexpr (requires { op.is_idle(); }) return op.is_idle();
  return false;
}

using ElementOp =
    std::variant<GiveBack, Flatten, Unflatten, Weigh, Withhold, Scan, AddOwn, FinishShard, SumStripes>;

}  // namespace gradwire
