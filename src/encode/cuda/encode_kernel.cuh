#pragma once

// The pass over the data: a block rounds and packs one tile, and puts it in the stash for place_kernel. Only
// a tile that finds the stash full, or expects to be deferred, waits for the sizes of the tiles before it and
// settles itself.

#include "core/cuda/overlap.cuh"
#include "encode/codec_memory.hpp"
#include "encode/cuda/batch.cuh"
#include "encode/cuda/pack_tile.cuh"
#include "encode/cuda/size_counters.cuh"

namespace gradwire::native::gpu {

__device__ inline TileMemory locate(const CodecMemory& memory, const Batch& batch, const Segment& segment,
                                    int tile) {
  const int start = tile * tile_elements;
  const DType dtype = batch.dtype_of(segment);
  const void* gradient = dtype == DType::float32
                             ? static_cast<const void*>(batch.elements_of<float>(segment) + start)
                             : batch.elements_of<Float16>(segment) + start;
  return {gradient, memory.residuals + segment.residual + start, dtype, segment.elements_in(tile)};
}

/// Returns false if a sum was not finite. A raw tile's sums go to `raw_slot`, and are not rounded.
__device__ inline bool stream_tile(const TileMemory& at, const RoundingRule& rule, const LossScale* scale,
                                   bool hold, Word* raw_slot, ThreadFindings& found, EncodeShared& shared) {
  bool finite = true;
#pragma unroll 1
  for (int first = 0; first < thread_groups; first += loaded_groups) {
    Group<float> sums[loaded_groups];
    Group<float> gradients[loaded_groups];
#pragma unroll
    for (int group = 0; group < loaded_groups; ++group) sums[group] = at.load(at.residual, first + group);
    at.load_gradient(first, gradients);
    if (scale != nullptr) {
#pragma unroll
      for (int index = 0; index < 4 * loaded_groups; ++index)
        gradients[index / 4].values[index % 4] *= scale->inverse;
    }
    finite &= add_finite(sums, gradients, found);
    if (raw_slot == nullptr) {
      round_groups(sums, first, at, rule, hold, found, shared);
      continue;
    }
#pragma unroll
    for (int group = 0; group < loaded_groups; ++group) {
      store_group(sums[group], reinterpret_cast<float*>(raw_slot), first_of(first + group), at.elements);
      at.store({}, at.residual, first + group);
    }
  }
  return finite;
}

/// Rounds again, to levels at which the tile fits its slot.
__device__ inline RankedTile clamp_tile(const TileMemory& at, RoundingRule rule, int level_limit,
                                        ThreadFindings& found, EncodeShared& shared) {
  __syncthreads();
  add_levels(at, rule.step_size, shared);
  rule.level_limit = level_limit;
  found = {.largest_sum = found.largest_sum, .largest_gradient = found.largest_gradient};
#pragma unroll 1
  for (int group = 0; group < thread_groups; ++group) {
    const Group<float> sums[]{at.load(at.residual, group)};
    round_groups(sums, group, at, rule, false, found, shared);
  }
  return rank_tile(rule, found, shared);
}

__device__ inline void copy_words(const EncodeShared& shared, int words, Word* target) {
  for (auto word = static_cast<int>(threadIdx.x); word < words; word += encode_threads)
    target[word] = shared.words[word];
}

/// Blocks that must fit one multiprocessor. Turing's holds 1024 threads, and every later one at least 1536.
#if __CUDA_ARCH__ == 750
inline constexpr int resident_encode_blocks = 1024 / encode_threads;
#else
inline constexpr int resident_encode_blocks = 1280 / encode_threads;
#endif

/// `prefetching` blocks fetch their tile into the L2 cache while the rule is still being made.
__global__ void __launch_bounds__(encode_threads, resident_encode_blocks)
    encode_kernel(const __grid_constant__ CodecMemory memory, const __grid_constant__ Batch batch,
                  const Scratch scratch, int prefetching, Word* message) {
  __shared__ EncodeShared shared;
  const int number = batch.first_tile + static_cast<int>(blockIdx.x);
  const int index = memory.history_of_tile[number];
  const Segment segment = memory.segments[memory.segment_of_tile[number]];
  const int turn = number - segment.tiles_before;
  if (threadIdx.x == 0 && static_cast<int>(blockIdx.x) < prefetching) {
    const TileMemory likely = locate(memory, batch, segment, turn);
    gradwire::gpu::prefetch(likely.gradient, likely.elements * (likely.dtype == DType::float32 ? 4 : 2));
    gradwire::gpu::prefetch(likely.residual, likely.elements * 4);
  }
  gradwire::gpu::wait_for_previous_kernel();
  gradwire::gpu::let_next_kernel_start();
  const RoundingRule rule = memory.histories[index].rule;
  const TileMemory at = locate(memory, batch, segment, segment.tile_in_turn(rule.first_tile, turn));

  if (rule.clip > 0 || memory.method.decay < 1) carry_over(memory, at, rule.clip);
  // Holding on to the sums saves a refund. It must give the same bits, so it is only for exact refunds.
  bool holds = !rule.toward_zero && turn > rule.likely_tiles;
  ThreadFindings found;
  if (!stream_tile(at, rule, memory.loss_scale, holds, segment.raw() ? message + segment.slot : nullptr,
                   found, shared)) {
    atomicOr(&reinterpret_cast<MessageHeader*>(message)->flags, not_finite_flag);
  }
  if (segment.raw()) return;

  Measurements& measured = memory.histories[index].measured;
  RankedTile ranked = rank_tile(rule, found, shared);
  if (const int wanted = ranked.shape.words(); turn == 0 && wanted > segment.capacity) {
    ranked = clamp_tile(at, rule, level_limit_to_fit(ranked.shape, segment.capacity), found, shared);
    if (threadIdx.x == 0) measured.wanted_words = wanted - ranked.shape.words();
  }
  if (holds && ranked.saturated) {
    add_levels(at, -rule.step_size, shared);
    holds = false;
  }

  const int words = ranked.shape.words();
  int stashed_at = -1;
  if (threadIdx.x == 0) {
    scratch.sizes.publish(segment, turn, words);
    if (!holds && words > 0) stashed_at = scratch.sizes.claim_stash(segment, words);
  }
  if (!holds) pack_tile(ranked, found, shared);
  if (threadIdx.x == 0) shared.stashed_at = stashed_at;
  __syncthreads();

  bool kept = true;
  if (shared.stashed_at >= 0) {
    copy_words(shared, words, scratch.stash + segment.slot + shared.stashed_at);
  } else if (words > 0) {
    if (warp_index() == 0) {
      const int offset = scratch.sizes.words_before(segment, turn);
      if (lane_index() == 0) shared.offset = offset;
    }
    __syncthreads();
    kept = shared.offset + words <= segment.capacity;
    if (kept == holds) add_levels(at, kept ? -rule.step_size : rule.step_size, shared);
    if (kept && holds) {
      pack_tile(ranked, found, shared);
      __syncthreads();
    }
    if (kept) copy_words(shared, words, message + segment.slot + segment.payload_at() + shared.offset);
  }

  if (threadIdx.x != 0) return;
  scratch.records[number] = {ranked.shape.descriptor(), stashed_at, largest_of(shared.largest_sum)};
  if (words > 0) {
    atomicAdd(kept ? &memory.totals->entries : &memory.totals->deferred_tiles,
              static_cast<Counter>(kept ? ranked.shape.ones + ranked.shape.larger : 1));
  }
  atomicMax(&measured.largest_gradient_bits, largest_of(shared.largest_gradient));
  atomicMax(&measured.largest_residual_bits, largest_of(kept ? shared.largest_residual : shared.largest_sum));
}

}  // namespace gradwire::native::gpu
