#pragma once

#include "cli/bench/element_ops.hpp"
#include "core/cuda/launch.cuh"

namespace gradwire::cli::bench {

inline constexpr int block_threads = 256;

/// A grid whose threads take `each` elements apiece.
inline gpu::Grid grid_for(std::int64_t elements, int each) {
  const std::int64_t per_block = std::int64_t{block_threads} * each;
  return {(elements + per_block - 1) / per_block, block_threads};
}

/// The index of this thread's item number `turn`, where a thread takes `turns` items and a warp neighbours.
__device__ inline std::int64_t item_index(int turn, int turns) {
  return (((std::int64_t{blockIdx.x} * turns) + turn) * block_threads) + threadIdx.x;
}

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

/// Groups of four that a thread of add_kernel loads before it stores: 16 bytes of T.
template <class T>
inline constexpr int add_turns = 4 / sizeof(T);

template <class T>
__global__ void add_kernel(float* __restrict__ sums, const T* __restrict__ values, std::int64_t elements) {
  constexpr int turns = add_turns<T>;
  if ((std::int64_t{blockIdx.x} + 1) * block_threads * turns * 4 > elements) {
    for (int turn = 0; turn < turns * 4; ++turn) {
      const std::int64_t index = item_index(turn, turns * 4);
      if (index < elements) sums[index] += widen(values[index]);
    }
    return;
  }
  Four<float> sum[turns];
  Four<T> value[turns];
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    sum[turn] = reinterpret_cast<const Four<float>*>(sums)[item_index(turn, turns)];
    value[turn] = reinterpret_cast<const Four<T>*>(values)[item_index(turn, turns)];
  }
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[turn].at[i] += widen(value[turn].at[i]);
    reinterpret_cast<Four<float>*>(sums)[item_index(turn, turns)] = sum[turn];
  }
}

inline constexpr int fill_bytes = 16;

template <class Byte>
__global__ void fill_kernel(Byte* target, std::int64_t bytes) {
  const std::int64_t first = item_index(0, 1) * fill_bytes;
  if (first + fill_bytes <= bytes) {
    *reinterpret_cast<Four<int>*>(target + first) = {{-1, -1, -1, -1}};
  } else {
    for (std::int64_t index = first; index < bytes; ++index) target[index] = 0xFF;
  }
}

/// A warp makes a row.
inline constexpr int generate_turns = Recipe::row_length / 32;

template <class T>
__global__ void generate_kernel(Recipe recipe, T* values, std::int64_t elements) {
  const std::int64_t row_index = item_index(0, 1) / 32;
  const std::int64_t start = row_index * Recipe::row_length;
  if (start >= elements) return;
  const Recipe::Row row = recipe.row(row_index);
  for (unsigned i = threadIdx.x % 32; i < Recipe::row_length && start + i < elements; i += 32) {
    values[start + i] = narrow<T>(row.factor * row.values[i]);
  }
}

inline constexpr int pass_turns = 4;

template <class Change>
__global__ void apply_kernel(Change change, std::int64_t elements) {
  for (int turn = 0; turn < pass_turns; ++turn) {
    const std::int64_t index = item_index(turn, pass_turns);
    if (index < elements) change(index);
  }
}

/// So many that the atomic additions take no time, even if every answer is yes.
inline constexpr int count_turns = 64;

template <class Ask>
__global__ void count_kernel(Ask ask, std::int64_t elements, unsigned long long* total) {
  unsigned yes = 0;
  for (int turn = 0; turn < count_turns; ++turn) {
    const std::int64_t index = item_index(turn, count_turns);
    if (index < elements && ask(index)) ++yes;
  }
  for (int distance = 16; distance > 0; distance /= 2) yes += __shfl_xor_sync(~0U, yes, distance);
  if (threadIdx.x % 32 == 0 && yes > 0) atomicAdd(total, static_cast<unsigned long long>(yes));
}

inline constexpr int digest_turns = 128;

template <class T>
__global__ void digest_kernel(const T* values, std::int64_t elements, std::int64_t first, Digest* total) {
  Digest sums;
  for (int turn = 0; turn < digest_turns; ++turn) {
    const std::int64_t index = item_index(turn, digest_turns);
    if (index < elements) sums.take(first + index, widen(values[index]));
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    sums.join({__shfl_xor_sync(~0U, sums.projection, distance), __shfl_xor_sync(~0U, sums.squares, distance),
               __shfl_xor_sync(~0U, sums.hash, distance)});
  }
  if (threadIdx.x % 32 != 0) return;
  atomicAdd(&total->projection, sums.projection);
  atomicAdd(&total->squares, sums.squares);
  atomicAdd(reinterpret_cast<unsigned long long*>(&total->hash), static_cast<unsigned long long>(sums.hash));
}

}  // namespace gradwire::cli::bench
