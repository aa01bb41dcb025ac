#pragma once

// A block packs a rounded tile's two lists in shared memory.

#include "encode/cuda/round_tile.cuh"

namespace gradwire::native::gpu {

__device__ inline Word largest_of(const Word (&of_warps)[encode_warps]) {
  return max(max(of_warps[0], of_warps[1]), max(of_warps[2], of_warps[3]));
}

struct RankedTile {
  TileShape shape;
  bool saturated;  ///< A level has reached the limit.
  Word ranks;      ///< Entries before this thread's, packed like the counts.
};

__device__ inline RankedTile rank_tile(const RoundingRule& rule, const ThreadFindings& found,
                                       EncodeShared& shared) {
  share_findings(found, shared);
  __syncthreads();
  Word in_lane = 0;
  Word in_earlier_warps = 0;
#pragma unroll
  for (int warp = 0; warp < encode_warps; ++warp) {
    if (warp == warp_index()) in_earlier_warps = in_lane;
    in_lane += shared.counts[warp][lane_index()];
  }
  const Word inclusive = warp_scan(in_lane);
  const Word total = __shfl_sync(whole_warp, inclusive, 31);
  const float top_level = level_of(float_of(largest_of(shared.largest_sum)), rule.inverse_step_size,
                                   static_cast<float>(rule.level_limit), rule.toward_zero, rule.head_start);
  return {TileShape::of_levels(static_cast<int>(total & 0xFFFFU), static_cast<int>(total >> 16),
                               static_cast<int>(top_level)),
          top_level == static_cast<float>(rule.level_limit), inclusive - in_lane + in_earlier_warps};
}

__device__ inline void or_bits(Word* words, Word start, Word value) {
  const Word spill = __funnelshift_l(value, 0, start);
  atomicOr(words + (start / 32), value << (start % 32));
  if (spill != 0) atomicOr(words + (start / 32) + 1, spill);
}

template <bool Larger>
__device__ void pack_list(const List& list, Word mask, Word negative, int rank, EncodeShared& shared) {
  if (mask == 0) return;
  const int first_position = (lane_index() * 128) + (warp_index() * 32);
  const bool bitmap = list.low_bits == 0;
  if (bitmap) or_bits(shared.words, list.upper_start + first_position, mask);
  for (; mask != 0; mask &= mask - 1, ++rank) {
    const int bit = __ffs(static_cast<int>(mask)) - 1;
    const int position = first_position + bit;
    if (!bitmap) {
      const Word upper = list.upper_start + (position >> list.low_bits) + rank;
      atomicOr(shared.words + (upper / 32), 1U << (upper % 32));
    }
    const int magnitude = Larger ? abs(shared.levels[bit / 4][threadIdx.x].values[bit % 4]) - 2 : 0;
    or_bits(shared.words, list.fields_start + (rank * list.field_bits),
            field_of(((negative >> bit) & 1U) != 0, position, list.low_bits, magnitude));
  }
}

/// Leaves the tile in shared.words, once the block has met at a barrier.
__device__ inline void pack_tile(const RankedTile& ranked, const ThreadFindings& found,
                                 EncodeShared& shared) {
  const int words = ranked.shape.words();
  for (auto word = static_cast<int>(threadIdx.x); word < words; word += encode_threads)
    shared.words[word] = 0;
  __syncthreads();
  pack_list<false>(ranked.shape.ones_list(), found.ones, found.negative,
                   static_cast<int>(ranked.ranks & 0xFFFFU), shared);
  pack_list<true>(ranked.shape.larger_list(), found.larger, found.negative,
                  static_cast<int>(ranked.ranks >> 16), shared);
}

}  // namespace gradwire::native::gpu
