#pragma once

#include <cmath>

#include "core/divide.hpp"
#include "gradwire/sharer.hpp"
#include "share/plan/ownership.hpp"

// What the exchanges send. plan_route counts from these, and the exchanges are built on them.
namespace gradwire {

/// Bits an element of the messages to owners, and of the sums that they return.
struct LegBits {
  double out;
  double back;
};

/// Rounding twice costs quality, so sharded may send three times the budget, padding included. The first leg
/// gets the budget, and the second 1.875 times that. No rank sends its own shard, so both are raised by up to
/// P/(P - 1), and at most 8/7, for as long as the busiest rank stays within that limit.
[[nodiscard]] LegBits leg_bits(Exchange exchange, std::span<const CodedTensor> tensors,
                               const Ownership& ownership, int owners, double bits);

/// In two_level's flat stripes, each tensor's share starts at a multiple of this, and the first follows a
/// stamp.
inline constexpr std::int64_t float_alignment = 4;

inline std::int64_t aligned_floats(std::int64_t elements) { return round_up(elements, float_alignment); }

/// What each rank sends in a ring all-reduce of float32 elements.
inline std::int64_t ring_bytes(std::int64_t elements, int ranks) {
  return std::llround(2.0 * sizeof(float) * static_cast<double>(elements) * (ranks - 1) / ranks);
}

[[nodiscard]] CodecOptions native_options(const SharerOptions& options);

/// Throws unless the tensors, the exchange and the native codec's options are valid.
void check_route_inputs(std::span<const TensorSpec> tensors, const SharerOptions& options);

/// plan_route, for arguments that have been checked.
[[nodiscard]] Route find_route(std::span<const TensorSpec> tensors, std::span<const int> nodes,
                               const SharerOptions& options);

}  // namespace gradwire
