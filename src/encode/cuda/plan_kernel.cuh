#pragma once

// The first launch of a step: a block samples each segment and plans its step, while further blocks clear the
// message and the size counters.

#include "encode/backend.hpp"
#include "encode/cuda/batch.cuh"
#include "encode/cuda/warp.cuh"

namespace gradwire::native::gpu {

inline constexpr int plan_threads = 1024;
inline constexpr int prime_threads = 256;

/// Before a segment's first step, finds the true largest magnitude, which later steps inherit. A block a
/// tile.
__global__ void __launch_bounds__(prime_threads)
    prime_kernel(const __grid_constant__ CodecMemory memory, const __grid_constant__ Batch batch) {
  const int turn = batch.first_tile + static_cast<int>(blockIdx.x);
  const int index = memory.segment_of_tile[turn];
  const Segment segment = memory.segments[index];
  SegmentState& state = memory.states[index];
  if (segment.raw() || state.steps > 0) return;
  const int tile = turn - segment.tiles_before;
  Word largest = 0;
  with_gradient_type(batch.dtype_of(segment), [&](auto type) {
    const auto* gradient = batch.elements_of<const decltype(type)>(segment) + (tile * tile_elements);
    for (auto element = static_cast<int>(threadIdx.x); element < segment.elements_in(tile);
         element += prime_threads) {
      const Word bits = magnitude_bits(widen(gradient[element]));
      if (bits < overflow_bits) largest = max(largest, bits);
    }
  });
  largest = warp_max(largest);
  if (lane_index() == 0) atomicMax(&state.outcome.largest_owed_bits, largest);
}

/// Adds this thread's share of the sample to a zeroed `sample` in shared memory.
template <class T>
__device__ void take_sample(const T* gradient, const float* residual, const Segment& segment,
                            const SegmentState& state, float decay, Sample& sample) {
  constexpr int loads = 4;
  const SampledGroups groups(segment, state.steps);
  Word largest_sum = 0;
  Word largest_gradient = 0;
  Word elements = 0;
  for (auto base = static_cast<int>(threadIdx.x); base < groups.count; base += loads * plan_threads) {
    Group<T> gradients[loads]{};
    Group<float> residuals[loads]{};
#pragma unroll
    for (int load = 0; load < loads; ++load) {
      const int index = base + (load * plan_threads);
      if (index >= groups.count) continue;
      const int first = groups.element(index);
      gradients[load] = load_group(gradient, first, segment.elements);
      residuals[load] = load_whole_group(residual, first);
      elements += min(group_elements, segment.elements - first);
    }
#pragma unroll
    for (int index = 0; index < loads * group_elements; ++index) {
      const float value = widen(gradients[index / 4].values[index % 4]);
      const float owed = residuals[index / 4].values[index % 4];
      const Word sum_bits = magnitude_bits(carried(owed, decay, state.plan.clip) + value);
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

/// Half of the block takes each histogram, from its highest bin down.
__device__ inline void make_cumulative(Sample& sample) {
  constexpr int half = plan_threads / 2;
  constexpr int bins = Histogram::bins / half;
  __shared__ Word warp_totals[plan_threads / 32];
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
  const std::int64_t first = (std::int64_t{block} * plan_threads) + threadIdx.x;
  const std::int64_t stride = std::int64_t{blocks} * plan_threads;
  auto* groups = reinterpret_cast<Group<Word>*>(clearing.message);
  for (std::int64_t index = first + 2; index < memory.message_words / 4; index += stride) groups[index] = {};
  for (std::int64_t index = first; index < clearing.counter_words; index += stride)
    clearing.counters[index] = 0;
  if (first == 0) {
    groups[1] = {};
    *reinterpret_cast<MessageHeader*>(clearing.message) = {
        magic, format_version, 0, static_cast<Word>(memory.totals->steps++), memory.layout_hash};
  }
}

__global__ void __launch_bounds__(plan_threads)
    plan_kernel(const __grid_constant__ CodecMemory memory, const __grid_constant__ Batch batch,
                const Clearing clearing) {
  const auto block = static_cast<int>(blockIdx.x);
  if (block >= batch.segments) {
    clear(memory, clearing, block - batch.segments, static_cast<int>(gridDim.x) - batch.segments);
    return;
  }
  const Segment segment = memory.segments[batch.first_segment + block];
  SegmentState state = memory.states[batch.first_segment + block];
  if (segment.raw()) return;

  begin_step(state, static_cast<Word>(memory.totals->skipped_steps));

  __shared__ Sample sample;
  auto* sample_words = reinterpret_cast<Word*>(&sample);
  for (auto index = threadIdx.x; index < sizeof sample / sizeof(Word); index += plan_threads)
    sample_words[index] = 0;
  __syncthreads();
  with_gradient_type(batch.dtype_of(segment), [&](auto type) {
    take_sample(batch.elements_of<const decltype(type)>(segment), memory.residuals + segment.residual,
                segment, state, memory.method.decay, sample);
  });
  __syncthreads();
  make_cumulative(sample);
  if (warp_index() > 0) return;

  // Every lane runs the policy, and tries another candidate in its searches.
  plan_step(state, sample, segment, batch.dtype_of(segment), memory.method,
            [](auto test) { return bit_length(__ballot_sync(whole_warp, test(lane_index()))) - 1; });
  if (lane_index() == 0) memory.states[batch.first_segment + block] = state;
}

}  // namespace gradwire::native::gpu
