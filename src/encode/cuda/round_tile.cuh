#pragma once

// The streaming part of encoding: a block adds a tile's gradient to its residual, rounds, and stores the new
// residual.

#include "encode/codec_memory.hpp"
#include "encode/cuda/warp.cuh"

namespace gradwire::native::gpu {

inline constexpr int encode_threads = 128;
inline constexpr int encode_warps = encode_threads / 32;
/// Warp w takes 8 rows of 128 elements from row 8w on, so each thread owns 32 consecutive positions.
inline constexpr int thread_groups = 8;
/// Groups that a thread loads at once. More would cost registers, and so resident blocks.
inline constexpr int loaded_groups = 2;

struct EncodeShared {
  Word words[max_tile_words];
  Group<std::int16_t> levels[thread_groups][encode_threads];
  Word counts[encode_warps][32];  ///< Ones, and above bit 16 larger levels.
  Word largest_sum[encode_warps];
  Word largest_gradient[encode_warps];
  Word largest_residual[encode_warps];
  int stashed_at;
  int offset;
};

/// The first element of one of this thread's groups.
__device__ inline int first_of(int group) {
  return (((warp_index() * thread_groups) + group) * 128) + (lane_index() * 4);
}

/// One tile's memory. The residual is padded with zeros, so a group that starts inside it lies inside it.
struct TileMemory {
  const void* gradient;
  float* residual;
  DType dtype;
  int elements;

  [[nodiscard]] __device__ Group<float> load(const float* values, int group) const {
    return first_of(group) < elements ? load_whole_group(values, first_of(group)) : Group<float>{};
  }
  __device__ void store(const Group<float>& from, float* values, int group) const {
    if (first_of(group) < elements) *reinterpret_cast<Group<float>*>(values + first_of(group)) = from;
  }

  template <int Count>
  __device__ void load_gradient(int first_group, Group<float> (&into)[Count]) const {
    with_gradient_type(dtype, [&](auto type) {
      const auto* values = static_cast<const decltype(type)*>(gradient);
      Group<decltype(type)> loaded[Count];
      if (elements == tile_elements && holds_groups(values)) {
#pragma unroll
        for (int group = 0; group < Count; ++group)
          loaded[group] = load_whole_group(values, first_of(first_group + group));
      } else {
#pragma unroll
        for (int index = 0; index < 4 * Count; ++index) {
          const int element = first_of(first_group + (index / 4)) + (index % 4);
          loaded[index / 4].values[index % 4] = element < elements ? values[element] : decltype(type){};
        }
      }
#pragma unroll
      for (int index = 0; index < 4 * Count; ++index)
        into[index / 4].values[index % 4] = widen(loaded[index / 4].values[index % 4]);
    });
  }
};

/// Decays and clips the residual. Each thread takes the elements that it will load.
__device__ inline void carry_over(const CodecMemory& memory, const TileMemory& tile, float clip) {
  double squares = 0;
#pragma unroll 2
  for (int group = 0; group < thread_groups; ++group) {
    Group<float> owed = tile.load(tile.residual, group);
    Group<float> lost = owed;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      owed.values[index] = carried(owed.values[index], memory.method.decay, clip);
      lost.values[index] -= owed.values[index];
      squares += static_cast<double>(lost.values[index]) * lost.values[index];
    }
    tile.store(owed, tile.residual, group);
    if (memory.dropped == nullptr) continue;
    float* dropped = memory.dropped + (tile.residual - memory.residuals);
    Group<float> total = tile.load(dropped, group);
#pragma unroll
    for (int index = 0; index < 4; ++index) total.values[index] += lost.values[index];
    tile.store(total, dropped, group);
  }
  add_over_warp(squares, &memory.totals->dropped_squares);
}

/// What a thread has found in its 32 elements. The masks have a bit for each of its positions.
struct ThreadFindings {
  Word ones = 0;
  Word larger = 0;
  Word negative = 0;
  Word largest_sum = 0;
  float largest_gradient = 0;
  float largest_residual = 0;
};

/// Adds `gradients` to `sums`, leaving out those whose sum is not finite. Returns false if there was one.
template <int Count>
__device__ bool add_finite(Group<float> (&sums)[Count], Group<float> (&gradients)[Count],
                           ThreadFindings& found) {
  const auto largest_sum = [&] {
    Word largest = 0;
#pragma unroll
    for (int index = 0; index < 4 * Count; ++index) {
      largest = max(largest, magnitude_bits(sums[index / 4].values[index % 4] +
                                            gradients[index / 4].values[index % 4]));
    }
    return largest;
  };
  Word largest = largest_sum();
  const bool finite = largest < overflow_bits;
  if (!finite) {
#pragma unroll
    for (int index = 0; index < 4 * Count; ++index) {
      float& gradient = gradients[index / 4].values[index % 4];
      if (magnitude_bits(sums[index / 4].values[index % 4] + gradient) >= overflow_bits) gradient = 0;
    }
    largest = largest_sum();
  }
  found.largest_sum = max(found.largest_sum, largest);
#pragma unroll
  for (int index = 0; index < 4 * Count; ++index) {
    const float gradient = gradients[index / 4].values[index % 4];
    sums[index / 4].values[index % 4] += gradient;
    found.largest_gradient = fmaxf(found.largest_gradient, fabsf(gradient));
  }
  return finite;
}

/// Rounds groups of sums, and stores what is left of them, or with `hold` the sums. Their levels wait in
/// shared memory.
template <bool TowardZero, int Count>
__device__ void round_groups_by(const Group<float> (&sums)[Count], int first_group, const TileMemory& tile,
                                const RoundingRule& rule, bool hold, ThreadFindings& found,
                                EncodeShared& shared) {
  Word ones = 0;
  Word larger = 0;
  Word negative = 0;
#pragma unroll
  for (int group = 0; group < Count; ++group) {
    Group<float> left;
    Group<std::int16_t> levels;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float sum = sums[group].values[index];
      const float level = level_of(sum, rule.inverse_step_size, static_cast<float>(rule.level_limit),
                                   TowardZero, rule.head_start);
      left.values[index] = residual_of(sum, level, rule.step_size);
      found.largest_residual = fmaxf(found.largest_residual, fabsf(left.values[index]));
      levels.values[index] = static_cast<std::int16_t>(bits_of(level + integer_grid));
      const Word bit = 1U << ((4 * group) + index);
      if (fabsf(level) == 1) ones |= bit;
      if (fabsf(level) > 1) larger |= bit;
      if (level < 0) negative |= bit;
    }
    if (hold) {
      tile.store(sums[group], tile.residual, first_group + group);
    } else {
      tile.store(left, tile.residual, first_group + group);
    }
    shared.levels[first_group + group][threadIdx.x] = levels;
  }
  found.ones |= ones << (4 * first_group);
  found.larger |= larger << (4 * first_group);
  found.negative |= negative << (4 * first_group);
}

/// The whole block takes one branch, so neither way of rounding pays for the other.
template <int Count>
__device__ void round_groups(const Group<float> (&sums)[Count], int first_group, const TileMemory& tile,
                             const RoundingRule& rule, bool hold, ThreadFindings& found,
                             EncodeShared& shared) {
  if (rule.toward_zero) {
    round_groups_by<true>(sums, first_group, tile, rule, hold, found, shared);
  } else {
    round_groups_by<false>(sums, first_group, tile, rule, hold, found, shared);
  }
}

/// Adds the tile's levels, times `step_size`, to its residual.
__device__ inline void add_levels(const TileMemory& tile, float step_size, const EncodeShared& shared) {
#pragma unroll 2
  for (int group = 0; group < thread_groups; ++group) {
    const Group<std::int16_t> levels = shared.levels[group][threadIdx.x];
    Group<float> owed = tile.load(tile.residual, group);
#pragma unroll
    for (int index = 0; index < 4; ++index)
      owed.values[index] = refund(owed.values[index], levels.values[index], step_size);
    tile.store(owed, tile.residual, group);
  }
}

/// Leaves this warp's counts and maxima in shared memory.
__device__ inline void share_findings(const ThreadFindings& found, EncodeShared& shared) {
  shared.counts[warp_index()][lane_index()] = __popc(found.ones) | (__popc(found.larger) << 16);
  const Word largest_sum = warp_max(found.largest_sum);
  const Word largest_gradient = warp_max(bits_of(found.largest_gradient));
  const Word largest_residual = warp_max(bits_of(found.largest_residual));
  if (lane_index() == 0) {
    shared.largest_sum[warp_index()] = largest_sum;
    shared.largest_gradient[warp_index()] = largest_gradient;
    shared.largest_residual[warp_index()] = largest_residual;
  }
}

}  // namespace gradwire::native::gpu
