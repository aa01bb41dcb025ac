#pragma once

// The element-wise work around the codec. The CPU and the GPU run the same functors.
//
// A step maps a gradient's element, and its places among the packed values and the residuals, to its result.
// One that `reads` gets 0 in place of a magnitude of `limit_bits` or more, and the bucket is then not finite.

#include <variant>

#include "share/rollback_steps.hpp"

namespace gradwire {

/// Copies into the float32 array that is summed, with all that is owed.
struct Pack {
  static constexpr bool reads = true;
  static constexpr bool writes = false;
  Verdict* verdict;
  native::Word limit_bits;
  float factor;
  float* packed;
  float* residuals;  ///< May be null.

  GRADWIRE_HD float operator()(float value, std::int64_t at, std::int64_t owed) const {
    if (residuals != nullptr) {
      value += residuals[owed] * verdict->loss_scale.factor;
      residuals[owed] = 0;
    }
    return packed[at] = value * factor;
  }
};

struct Unpack {
  static constexpr bool reads = false;
  static constexpr bool writes = true;
  const Verdict* verdict;
  const float* packed;
  float* dropped;  ///< May be null.

  GRADWIRE_HD float operator()(float /*value*/, std::int64_t at, std::int64_t owed) const {
    if (verdict->not_finite == 0) return packed[at];
    if (dropped != nullptr) dropped[owed] += packed[at] * verdict->loss_scale.inverse;
    return float_of(nan_bits);
  }
};

/// Only looks for elements that are not finite.
struct Scan {
  static constexpr bool reads = true;
  static constexpr bool writes = false;
  static constexpr native::Word limit_bits = native::overflow_bits;
  Verdict* verdict;

  GRADWIRE_HD float operator()(float value, std::int64_t /*at*/, std::int64_t /*owed*/) const {
    return value;
  }
};

/// Adds an owner's own gradient, unrounded, to the sum of its peers' messages.
struct AddOwn {
  static constexpr bool reads = true;
  static constexpr bool writes = false;
  static constexpr native::Word limit_bits = native::overflow_bits;
  Verdict* verdict;
  float* sums;

  GRADWIRE_HD float operator()(float value, std::int64_t at, std::int64_t /*owed*/) const {
    return sums[at] += value;
  }
};

/// Gives an owner the mean of its shard, with all that it owes there.
struct SettleShard {
  static constexpr bool reads = false;
  static constexpr bool writes = true;
  const Verdict* verdict;
  float factor;
  const float* sums;
  float* residuals;
  float* dropped;  ///< May be null.

  GRADWIRE_HD float operator()(float /*value*/, std::int64_t at, std::int64_t owed) const {
    if (verdict->not_finite != 0) {
      if (dropped != nullptr) dropped[owed] += sums[at] * verdict->loss_scale.inverse;
      return float_of(nan_bits);
    }
    const float sum = sums[at] + (residuals[owed] * verdict->loss_scale.factor);
    residuals[owed] = 0;
    return sum * factor;
  }
};

/// Adds the parts that a lane received, which lie `stride` apart, to its own.
struct SumParts {
  static constexpr bool reads = false;
  static constexpr bool writes = true;
  const float* own;
  const float* received;
  std::int64_t stride;
  int parts;

  GRADWIRE_HD float operator()(float /*value*/, std::int64_t at, std::int64_t /*owed*/) const {
    float sum = own[at];
    for (int part = 0; part < parts; ++part) sum += received[(part * stride) + at];
    return sum;
  }
};

/// Returns a result to the residual, unless a rollback already has.
struct GiveBack {
  static constexpr bool reads = true;
  static constexpr bool writes = false;
  static constexpr native::Word limit_bits = native::overflow_bits;
  Verdict* verdict;  ///< One that no step reads.
  const Verdict* last_step;
  const ResultUse* use;  ///< Null without rollback.
  float weight;
  float* residuals;

  GRADWIRE_HD float operator()(float value, std::int64_t /*at*/, std::int64_t owed) const {
    const bool undone = use != nullptr && use->stage == ResultUse::Stage::undone;
    if (!undone) residuals[owed] += weight * value * last_step->loss_scale.inverse;
    return value;
  }
};

using ElementStep = std::variant<GiveBack, Pack, Unpack, Scan, AddOwn, SettleShard, SumParts>;

}  // namespace gradwire
