#pragma once

// Collectives over a whole warp, and access to groups of four elements.

#include "encode/format.hpp"

namespace gradwire::native::gpu {

inline constexpr unsigned whole_warp = 0xFFFFFFFFU;

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % 32); }

__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / 32); }

__device__ inline Word warp_sum(Word value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(whole_warp, value);
#else
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(whole_warp, value, distance);
  return value;
#endif
}

__device__ inline Word warp_max(Word value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(whole_warp, value);
#else
  for (int distance = 16; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(whole_warp, value, distance));
  }
  return value;
#endif
}

/// Adds every lane's `value` to `total`.
__device__ inline void add_over_warp(double value, double* total) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(whole_warp, value, distance);
  if (lane_index() == 0) atomicAdd(total, value);
}

/// The sum over this lane and all lower ones of its team of `Lanes`.
template <int Lanes = 32>
__device__ Word warp_scan(Word value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const Word lower = __shfl_up_sync(whole_warp, value, distance);
    if (lane_index() % Lanes >= distance) value += lower;
  }
  return value;
}

template <class T>
struct alignas(4 * sizeof(T)) Group {
  T values[4];
};

template <class T>
__device__ inline bool holds_groups(const T* data) {
  return reinterpret_cast<std::uintptr_t>(data) % sizeof(Group<T>) == 0;
}

/// Elements `first` to `first + 3` of an aligned array that has them all.
template <class T>
__device__ inline Group<T> load_whole_group(const T* data, int first) {
  return *reinterpret_cast<const Group<T>*>(data + first);
}

/// The same for any array of `size` elements, with zeros past its end.
template <class T>
__device__ inline Group<T> load_group(const T* data, int first, int size) {
  if (holds_groups(data) && first + 4 <= size) return load_whole_group(data, first);
  Group<T> group{};
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    if (first + index < size) group.values[index] = data[first + index];
  }
  return group;
}

/// Stores the part of a group that lies inside an array of `size` elements.
template <class T>
__device__ inline void store_group(const Group<T>& group, T* data, int first, int size) {
  if (holds_groups(data) && first + 4 <= size) {
    *reinterpret_cast<Group<T>*>(data + first) = group;
    return;
  }
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    if (first + index < size) data[first + index] = group.values[index];
  }
}

}  // namespace gradwire::native::gpu
