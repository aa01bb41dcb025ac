#pragma once

#include <cmath>

#include "core/divide.hpp"
#include "gradwire/sharer.hpp"
#include "share/plan/ownership.hpp"

// What the exchanges send. Routes are counted from these, and the exchanges are built on them.
namespace gradwire {

/// Who sums what, in a whole group of ranks. It lasts when the budget changes.
struct Division {
  Division() = default;
  /// `across_nodes` is gather, sharded or reduce_scatter. Outside two_level each rank is a node.
  Division(std::span<const CodedTensor> tensors, Exchange across_nodes, int node_count, int ranks_per_node,
           double bits);

  Exchange across = Exchange::gather;
  int nodes = 1;
  Ownership stripes;              ///< How a node divides the tensors.
  std::vector<Ownership> shards;  ///< For each stripe, how the nodes divide it, counted from its start.
};

/// What the rank that sends most sends in a step of one bucket, without the tensors that are dense.
struct Load {
  std::int64_t bytes_sent = 0;
  std::int64_t in_node_bytes = 0;
  /// In sharded, the sums return in two hops, through all ranks. That spares the owners where they are few.
  bool relayed = false;
};

[[nodiscard]] Load load_of(const Division& division, std::span<const CodedTensor> tensors, double bits);

/// The words that a member passes on, of all owners' sums laid end to end.
[[nodiscard]] Shard relayed_part(std::int64_t words, int members, int member);
[[nodiscard]] Shard overlap_of(Shard one, Shard other);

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

/// What each rank sends in a ring all-reduce.
inline std::int64_t ring_bytes(std::int64_t elements, int ranks, DType dtype = DType::float32) {
  return std::llround(2.0 * static_cast<double>(size_of(dtype) * elements) * (ranks - 1) / ranks);
}

/// What a rank sends for a bucket's dense gradients of this size: a stamp to each peer, and an all-reduce.
[[nodiscard]] inline std::int64_t plain_sum_bytes(std::int64_t bytes, int ranks) {
  return ((ranks - 1) * std::int64_t{sizeof(float)}) + ring_bytes(bytes, ranks, DType::uint8);
}

}  // namespace gradwire
