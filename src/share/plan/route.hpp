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

/// Rounding twice costs quality, so sharded spends what keeps a rank's traffic, padding included, under three
/// times the budget. No rank sends its own shard, which leaves up to P/(P - 1) for the others. Under 8 ranks
/// that factor is at most 8/7: there much of each sum is the owner's and unrounded, and more would buy
/// little.
[[nodiscard]] LegBits leg_bits(Exchange exchange, const Ownership& ownership, int owners, double bits);

/// In two_level's packed stripes, each tensor's share starts at a multiple of this, and the first follows a
/// stamp.
inline constexpr std::int64_t stripe_alignment = 4;

inline std::int64_t stripe_floats(std::int64_t elements) { return round_up(elements, stripe_alignment); }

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
