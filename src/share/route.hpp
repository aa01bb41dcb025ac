#pragma once

#include <algorithm>
#include <cmath>

#include "encode/format.hpp"
#include "gradwire/sharer.hpp"

// What the exchanges send. plan_route counts from these, and the exchanges are built on them.
namespace gradwire {

/// The budget of sharded's second leg. A second rounding costs quality, so it gets the most that keeps both
/// legs, padding included, under three times the budget.
inline double return_bits(double bits) { return std::min(1.875 * bits, max_fixed_step_bits); }

/// In two_level's float32 parts, each piece starts at a multiple of this, and the first follows a stamp.
inline constexpr std::int64_t lane_alignment = 4;

inline std::int64_t lane_floats(std::int64_t elements) {
  return (elements + lane_alignment - 1) / lane_alignment * lane_alignment;
}

/// What each rank sends in a ring all-reduce of float32 elements.
inline std::int64_t ring_bytes(std::int64_t elements, int ranks) {
  return std::llround(2.0 * sizeof(float) * static_cast<double>(elements) * (ranks - 1) / ranks);
}

/// The ranks of each node, in order of their first ranks.
[[nodiscard]] std::vector<std::vector<int>> ranks_by_node(std::span<const int> nodes);

[[nodiscard]] CodecOptions native_options(const SharerOptions& options);

}  // namespace gradwire
