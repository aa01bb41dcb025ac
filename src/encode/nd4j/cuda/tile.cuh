#pragma once

// How a block holds a tile of 4096 elements. A warp has 512 of them as four rows of 128, and a thread has
// four neighbours from each row, so that every access is coalesced.

#include "encode/cuda/warp.cuh"
#include "encode/nd4j/backend.hpp"

namespace gradwire::nd4j::gpu {

using native::gpu::Group;
using native::gpu::lane_index;
using native::gpu::warp_index;
using native::gpu::warp_scan;
using native::gpu::warp_sum;
using native::gpu::whole_warp;

inline constexpr int tile_threads = 256;
inline constexpr int tile_warps = tile_threads / 32;
inline constexpr int tile_elements = tile_threads * word_elements;
inline constexpr int thread_groups = word_elements / 4;

struct Tile {
  std::int64_t first;
  int elements;  ///< 0 past the end.

  __device__ Tile(int number, std::int64_t length) : first(std::int64_t{number} * tile_elements) {
    const std::int64_t left = length - first;
    elements = left >= tile_elements ? tile_elements : max(static_cast<int>(left), 0);
  }

  /// The bitmap word that this thread loads or stores.
  [[nodiscard]] __device__ Word word() const {
    return (static_cast<Word>(first) / word_elements) + (warp_index() * 32) + ((lane_index() % 4) * 8) +
           (lane_index() / 4);
  }
};

/// Turns the flags of a thread's own elements into its Tile::word, and the other way. Four neighbouring lanes
/// hold a 4 x 4 matrix of nibbles in each half of their words, and this transposes it.
__device__ inline Word trade_flags(Word flags) {
  const Word odd = lane_index() & 1;
  const Word kept = 0x0F0F0F0FU << (4 * odd);
  const Word neighbour = __shfl_xor_sync(whole_warp, flags, 1);
  flags = (flags & kept) | (__funnelshift_r(neighbour, neighbour, 28 - (24 * odd)) & ~kept);
  return __byte_perm(flags, __shfl_xor_sync(whole_warp, flags, 2), (lane_index() & 2) != 0 ? 0x3715 : 0x6240);
}

/// A thread's 16 elements of a tile, with zeros past the end.
template <class T>
struct Share {
  Group<T> groups[thread_groups];

  __device__ T& operator[](int index) { return groups[index / 4].values[index % 4]; }

  __device__ static int first_of(int group) {
    return (warp_index() * 512) + (group * 128) + (lane_index() * 4);
  }

  __device__ static bool is_whole(const T* array, Tile tile) {
    return tile.elements == tile_elements && native::gpu::holds_groups(array);
  }

  __device__ void load_whole(const T* array, Tile tile) {
#pragma unroll
    for (int group = 0; group < thread_groups; ++group) {
      groups[group] = native::gpu::load_whole_group(array + tile.first, first_of(group));
    }
  }

  __device__ void load(const T* array, Tile tile) {
    if (is_whole(array, tile)) return load_whole(array, tile);
#pragma unroll
    for (int index = 0; index < word_elements; ++index) {
      const int element = first_of(index / 4) + (index % 4);
      (*this)[index] = element < tile.elements ? array[tile.first + element] : T{};
    }
  }

  /// Stores at least the elements whose bit is set in `changed`.
  __device__ void store(T* array, Tile tile, Word changed) {
    if (is_whole(array, tile)) {
#pragma unroll
      for (int group = 0; group < thread_groups; ++group) {
        if ((changed & (0xFU << (4 * group))) == 0) continue;
        *reinterpret_cast<Group<T>*>(array + tile.first + first_of(group)) = groups[group];
      }
      return;
    }
#pragma unroll
    for (int index = 0; index < word_elements; ++index) {
      const int element = first_of(index / 4) + (index % 4);
      if (element < tile.elements && ((changed >> index) & 1U) != 0)
        array[tile.first + element] = (*this)[index];
    }
  }
};

}  // namespace gradwire::nd4j::gpu
