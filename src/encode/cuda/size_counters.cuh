#pragma once

#include "encode/cuda/warp.cuh"

namespace gradwire::native::gpu {

/// How tiles learn their offsets. Sizes are published twice, by tile and summed over runs of tiles, so four
/// loads a lane give any offset. A counter holds words, and above them a count of tiles. All start a step at
/// zero.
struct SizeCounters {
  static constexpr int run_tiles = 64;
  static constexpr int count_shift = 20;
  static constexpr int words_per_tile = 3;
  static_assert(run_tiles * run_tiles >= max_segment_tiles &&
                run_tiles * max_tile_words < (1 << count_shift));

  Word* counters = nullptr;

  __device__ void publish(const Segment& segment, int turn, int words) const {
    const Word entry = (1U << count_shift) | words;
    *static_cast<volatile Word*>(of_tiles(segment) + turn) = entry;
    atomicAdd(of_runs(segment) + (turn / run_tiles), entry);
  }

  /// Claims room in the segment's stash, in no particular order. Returns its offset, or -1 if it is full.
  [[nodiscard]] __device__ int claim_stash(const Segment& segment, int words) const {
    const auto offset =
        static_cast<int>(atomicAdd(of_runs(segment) + segment.tiles, static_cast<Word>(words)));
    return offset + words <= segment.capacity ? offset : -1;
  }

  /// For a whole warp: the words before `turn`, or as soon as they pass the capacity, some number that does.
  /// It waits only for blocks with lower numbers, which the GPU starts first.
  [[nodiscard]] __device__ int words_before(const Segment& segment, int turn) const {
    const volatile Word* ranges = of_runs(segment);
    const volatile Word* tiles = of_tiles(segment) + (turn - (turn % run_tiles));
    for (;; __nanosleep(256)) {
      Word words = 0;
      Word published = 0;
#pragma unroll
      for (int half = 0; half < run_tiles; half += 32) {
        const int index = half + lane_index();
        const Word range = index < turn / run_tiles ? ranges[index] : 0;
        const Word tile = index < turn % run_tiles ? tiles[index] : 0;
        words += (range + tile) % (1U << count_shift);
        published += (range + tile) >> count_shift;
      }
      const auto total = static_cast<int>(warp_sum(words));
      if (warp_sum(published) == static_cast<Word>(turn) || total > segment.capacity) return total;
    }
  }

 private:
  [[nodiscard]] __device__ Word* of_tiles(const Segment& segment) const {
    return counters + (words_per_tile * segment.tiles_before);
  }
  [[nodiscard]] __device__ Word* of_runs(const Segment& segment) const {
    return of_tiles(segment) + segment.tiles;
  }
};

/// What the pass over the data leaves for the pass that places the tiles.
struct alignas(16) TileRecord {
  Word descriptor;
  int stashed_at;  ///< -1 for a tile that has placed or deferred itself.
  Word largest_sum;
};

struct Scratch {
  SizeCounters sizes;
  TileRecord* records = nullptr;  ///< In the order of the turns.
  Word* stash = nullptr;          ///< Laid out like a message; holds each slot's tiles in any order.
};

}  // namespace gradwire::native::gpu
