#pragma once

// The last launch of a step: a warp for each tile moves it from the stash to its place, and fills the
// directory.

#include "core/cuda/overlap.cuh"
#include "encode/codec_memory.hpp"
#include "encode/cuda/size_counters.cuh"
#include "encode/cuda/sum_lists.cuh"

namespace gradwire::native::gpu {

inline constexpr int place_warps = 8;

/// Gives the entries of a stashed list back to the residual.
__device__ inline void refund_list(const Word* words, const List& list, int lowest_level, float step_size,
                                   float* residual) {
  int rank = 0;
  for (int base = 0; base < list.upper_bits(); base += 32 * 32) {
    const int first = base + (32 * lane_index());
    const int left = list.upper_bits() - first;
    const Word bits =
        left > 0 ? window(words, list.upper_start + first) & (0xFFFFFFFFU >> max(32 - left, 0)) : 0;
    const auto inclusive = static_cast<int>(warp_scan(__popc(bits)));
    for_each_entry(words, list, lowest_level, bits, first, rank + inclusive - __popc(bits),
                   [&](int /*rank*/, Word position, int level) {
                     float& owed = residual[transposed(static_cast<int>(position))];
                     owed = refund(owed, static_cast<float>(level), step_size);
                   });
    rank += __shfl_sync(whole_warp, inclusive, 31);
  }
}

/// One lane runs this. What follows from the offsets is written once for the segment, since atomics on one
/// address are slow.
__device__ inline void list_tile(const CodecMemory& memory, const Segment& segment, SegmentHistory& history,
                                 int turn, TileShape shape, int offset, Word* slot) {
  const int tile = segment.tile_in_turn(history.rule.first_tile, turn);
  const int end = offset + shape.words();
  const bool last = turn + 1 == segment.tiles;
  if (turn == 0) {
    slot[Segment::step_size_at] = bits_of(history.rule.step_size);
    slot[Segment::first_tile_at] = history.rule.first_tile;
    if (history.rule.clip_by_guard) atomicAdd(&memory.totals->guard_clips, Counter{1});
  }
  if (end <= segment.capacity) {
    list_in_directory(segment, slot, tile, shape, offset);
    if (last) atomicAdd(&memory.totals->used_words, static_cast<Counter>(end));
  } else if (offset <= segment.capacity) {
    history.measured.first_deferred_tile = tile;
    atomicAdd(&memory.totals->used_words, static_cast<Counter>(offset));
  }
  if (last) history.measured.wanted_words += end;
}

__global__ void __launch_bounds__(32 * place_warps)
    place_kernel(const __grid_constant__ CodecMemory memory, int first_tile, int tiles, const Scratch scratch,
                 Word* message) {
  const int number = first_tile + min((static_cast<int>(blockIdx.x) * place_warps) + warp_index(), tiles);
  const int index = memory.segment_of_tile[min(number, first_tile + tiles - 1)];
  const Segment segment = memory.segments[index];
  gradwire::gpu::wait_for_previous_kernel();
  gradwire::gpu::let_next_kernel_start();
  if (number == first_tile + tiles || segment.raw()) return;

  SegmentHistory& history = memory.histories[segment.history];
  const int turn = number - segment.tiles_before;
  const TileRecord record = scratch.records[number];
  const int offset = scratch.sizes.words_before(segment, turn);
  const TileShape shape = TileShape::of_descriptor(record.descriptor);
  const int words = shape.words();
  Word* slot = message + segment.slot;
  if (record.stashed_at >= 0) {
    const Word* __restrict__ stashed = scratch.stash + segment.slot + record.stashed_at;
    if (offset + words <= segment.capacity) {
      Word* __restrict__ target = slot + segment.payload_at() + offset;
#pragma unroll 4
      for (int word = lane_index(); word < words; word += 32) target[word] = stashed[word];
    } else {
      const int start = segment.tile_in_turn(history.rule.first_tile, turn) * tile_elements;
      refund_list(stashed, shape.ones_list(), 1, history.rule.step_size,
                  memory.residuals + segment.residual + start);
      refund_list(stashed, shape.larger_list(), 2, history.rule.step_size,
                  memory.residuals + segment.residual + start);
      if (lane_index() == 0) {
        atomicAdd(&memory.totals->entries, -static_cast<Counter>(shape.ones + shape.larger));
        atomicAdd(&memory.totals->deferred_tiles, Counter{1});
        atomicMax(&history.measured.largest_residual_bits, record.largest_sum);
      }
    }
  }
  if (lane_index() == 0) list_tile(memory, segment, history, turn, shape, offset, slot);
}

}  // namespace gradwire::native::gpu
