#pragma once

// The first launch of a step: a few blocks sample each segment, and the last of them chooses its rule, while
// further blocks clear the message and the size counters.

#include "core/cuda/overlap.cuh"
#include "encode/codec_memory.hpp"
#include "encode/cuda/batch.cuh"
#include "encode/cuda/warp.cuh"

namespace gradwire::native::gpu {

inline constexpr int sample_threads = 1024;
inline constexpr int prime_threads = 256;

/// Before a segment's first step, finds the true largest magnitude, which later steps inherit. A block a
/// tile.
__global__ void __launch_bounds__(prime_threads)
    prime_kernel(const __grid_constant__ CodecMemory memory, const __grid_constant__ Batch batch) {
  const int turn = batch.first_tile + static_cast<int>(blockIdx.x);
  const Segment segment = memory.segments[memory.segment_of_tile[turn]];
  SegmentHistory& history = memory.histories[segment.history];
  if (segment.raw() || history.steps > 0) return;
  const int tile = turn - segment.tiles_before;
  const float inverse_scale = read(memory.loss_scale).inverse;
  Word largest = 0;
  with_gradient_type(batch.dtype_of(segment), [&](auto type) {
    const auto* gradient = batch.elements_of<const decltype(type)>(segment) + (tile * tile_elements);
    for (auto element = static_cast<int>(threadIdx.x); element < segment.elements_in(tile);
         element += prime_threads) {
      const Word bits = magnitude_bits(widen(gradient[element]) * inverse_scale);
      if (bits < overflow_bits) largest = max(largest, bits);
    }
  });
  largest = warp_max(largest);
  if (lane_index() == 0) atomicMax(&history.measured.largest_residual_bits, largest);
}

/// Adds this thread's part of share `share` of the sample to a zeroed `sample` in shared memory.
template <class T>
__device__ void take_sample(const T* gradient, const float* residual, const Segment& segment,
                            const SegmentHistory& history, float decay, float inverse_scale, int share,
                            int shares, Sample& sample) {
  const SampledGroups groups(segment, history.steps);
  Word largest_sum = 0;
  Word largest_gradient = 0;
  Word elements = 0;
  constexpr int loads = 4;
  const int stride = shares * sample_threads;
  for (int base = (share * sample_threads) + static_cast<int>(threadIdx.x); base < groups.count;
       base += loads * stride) {
    Group<float> owed[loads]{};
    Group<T> values[loads]{};
#pragma unroll
    for (int load = 0; load < loads; ++load) {
      if (base + (load * stride) >= groups.count) continue;
      const int first = groups.element(base + (load * stride));
      owed[load] = load_whole_group(residual, first);
      values[load] = load_group(gradient, first, segment.elements);
      elements += min(group_elements, segment.elements - first);
    }
#pragma unroll
    for (int index = 0; index < loads * group_elements; ++index) {
      const float value = widen(values[index / 4].values[index % 4]) * inverse_scale;
      const Word sum_bits =
          magnitude_bits(carried(owed[index / 4].values[index % 4], decay, history.rule.clip) + value);
      const Word gradient_bits = magnitude_bits(value);
      if (sum_bits >= overflow_bits) continue;
      if (sum_bits != 0) atomicAdd(&sample.sums.counts[sum_bits >> Histogram::bin_shift], 1U);
      if (gradient_bits != 0) atomicAdd(&sample.gradients.counts[gradient_bits >> Histogram::bin_shift], 1U);
      largest_sum = max(largest_sum, sum_bits);
      largest_gradient = max(largest_gradient, gradient_bits);
    }
  }
  largest_sum = warp_max(largest_sum);
  largest_gradient = warp_max(largest_gradient);
  elements = warp_sum(elements);
  if (lane_index() == 0) {
    atomicMax(&sample.sums.largest_bits, largest_sum);
    atomicMax(&sample.gradients.largest_bits, largest_gradient);
    atomicAdd(&sample.elements, elements);
  }
}

/// Where the blocks that share a segment's sample pool it. All zero between steps.
struct PooledSample {
  Sample sample;
  Word arrived;
};

/// One multiprocessor fetches scattered elements slowly, so large segments share the work.
struct Sampling {
  /// Only segments this long have a pool, which keeps scratch under 0.1 byte an element.
  static constexpr int pooled_tiles = 96;

  PooledSample* pools = nullptr;
  int shares = 1;

  /// Such segments start at least pooled_tiles apart, so each has its own.
  [[nodiscard]] __device__ PooledSample& pool_of(const Segment& segment) const {
    return pools[segment.tiles_before / pooled_tiles];
  }
};

inline constexpr int sample_words = sizeof(Sample) / sizeof(Word);

/// Returns true in the last block to arrive, whose `sample` then holds all shares.
__device__ inline bool pool_sample(Sample& sample, PooledSample& pool, int shares) {
  auto* mine = reinterpret_cast<Word*>(&sample);
  auto* pooled = reinterpret_cast<Word*>(&pool.sample);
  for (auto index = static_cast<int>(threadIdx.x); index < sample_words; index += sample_threads) {
    if (mine[index] == 0) continue;
    if (mine + index == &sample.sums.largest_bits || mine + index == &sample.gradients.largest_bits) {
      atomicMax(pooled + index, mine[index]);
    } else {
      atomicAdd(pooled + index, mine[index]);
    }
  }
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(&pool.arrived, 1U) + 1 == static_cast<Word>(shares);
    __threadfence();
  }
  if (__syncthreads_or(last) == 0) return false;

  constexpr int loads = (sample_words + sample_threads - 1) / sample_threads;
  Word words[loads];
#pragma unroll
  for (int load = 0; load < loads; ++load) {
    const int index = (load * sample_threads) + static_cast<int>(threadIdx.x);
    words[load] = index < sample_words ? __ldcg(pooled + index) : 0;
  }
#pragma unroll
  for (int load = 0; load < loads; ++load) {
    const int index = (load * sample_threads) + static_cast<int>(threadIdx.x);
    if (words[load] == 0) continue;
    mine[index] = words[load];
    pooled[index] = 0;
  }
  if (threadIdx.x == 0) pool.arrived = 0;
  __syncthreads();
  return true;
}

/// Half of the block takes each histogram, from its highest bin down.
__device__ inline void make_cumulative(Sample& sample) {
  constexpr int half = sample_threads / 2;
  constexpr int bins = Histogram::bins / half;
  __shared__ Word warp_totals[sample_threads / 32];
  Histogram& histogram = threadIdx.x < half ? sample.sums : sample.gradients;
  Word* mine = histogram.counts + Histogram::bins - (bins * ((threadIdx.x % half) + 1));
  Word running[bins];
  Word total = 0;
#pragma unroll
  for (int bin = bins - 1; bin >= 0; --bin) running[bin] = total += mine[bin];
  const Word inclusive = warp_scan(total);
  if (lane_index() == 31) warp_totals[warp_index()] = inclusive;
  __syncthreads();
  const bool earlier =
      lane_index() < warp_index() && lane_index() / (half / 32) == warp_index() / (half / 32);
  const Word above = warp_sum(earlier ? warp_totals[lane_index()] : 0) + inclusive - total;
#pragma unroll
  for (int bin = 0; bin < bins; ++bin) mine[bin] = running[bin] + above;
  __syncthreads();
}

/// What the first batch of a step clears.
struct Clearing {
  Word* message = nullptr;
  Word* counters = nullptr;
  int counter_words = 0;
};

__device__ inline void clear(const CodecMemory& memory, const Clearing& clearing, int block, int blocks) {
  static_assert(header_words <= 8);
  const std::int64_t first = (std::int64_t{block} * sample_threads) + threadIdx.x;
  const std::int64_t stride = std::int64_t{blocks} * sample_threads;
  auto* groups = reinterpret_cast<Group<Word>*>(clearing.message);
  for (std::int64_t index = first + 2; index < memory.message_words / 4; index += stride) groups[index] = {};
  for (std::int64_t index = first; index < clearing.counter_words; index += stride)
    clearing.counters[index] = 0;
  if (first == 0) {
    groups[1] = {};
    *reinterpret_cast<MessageHeader*>(clearing.message) = begin_message(memory, 0);
  }
}

__global__ void __launch_bounds__(sample_threads)
    sample_kernel(const __grid_constant__ CodecMemory memory, const __grid_constant__ Batch batch,
                  const Sampling sampling, const Clearing clearing) {
  const auto block = static_cast<int>(blockIdx.x);
  const int samplers = batch.segments * sampling.shares;
  if (block >= samplers) {
    gradwire::gpu::wait_for_previous_kernel();
    gradwire::gpu::let_next_kernel_start();
    clear(memory, clearing, block - samplers, static_cast<int>(gridDim.x) - samplers);
    return;
  }
  const int share = block % sampling.shares;
  const Segment segment = memory.segments[batch.first_segment + (block / sampling.shares)];
  __shared__ Sample sample;
  for (auto word = static_cast<int>(threadIdx.x); word < sample_words; word += sample_threads)
    reinterpret_cast<Word*>(&sample)[word] = 0;
  gradwire::gpu::wait_for_previous_kernel();
  const int shares = segment.tiles >= Sampling::pooled_tiles ? sampling.shares : 1;
  if (segment.raw() || share >= shares) return;

  SegmentHistory history = memory.histories[segment.history];
  const float inverse_scale = read(memory.loss_scale).inverse;
  begin_step(history, static_cast<Word>(memory.totals->skipped_steps));
  __syncthreads();
  with_gradient_type(batch.dtype_of(segment), [&](auto type) {
    take_sample(batch.elements_of<const decltype(type)>(segment), memory.residuals + segment.residual,
                segment, history, memory.method.decay, inverse_scale, share, shares, sample);
  });
  __syncthreads();
  gradwire::gpu::let_next_kernel_start();
  if (shares > 1 && !pool_sample(sample, sampling.pool_of(segment), shares)) return;
  make_cumulative(sample);
  if (warp_index() > 0) return;

  // Every lane runs the policy, and tries another candidate in its searches.
  choose_rule(history, sample, segment, inverse_scale, memory.method,
              [](auto test) { return bit_length(__ballot_sync(whole_warp, test(lane_index()))) - 1; });
  if (lane_index() == 0) memory.histories[segment.history] = history;
}

}  // namespace gradwire::native::gpu
