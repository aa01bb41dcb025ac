#pragma once

// The pass over the data: a block holds one tile in registers, rounds and packs it, and learns its place in
// the slot from the sizes that the blocks before it publish. Gradient and residual are read once, and there
// is no scratch copy of the message.

#include "encode/backend.hpp"
#include "encode/cuda/batch.cuh"
#include "encode/cuda/warp.cuh"

namespace gradwire::native::gpu {

inline constexpr int encode_threads = 128;
inline constexpr int encode_warps = encode_threads / 32;
/// Warp w takes 8 rows of 128 elements from row 8w on, so each thread owns 32 consecutive positions.
inline constexpr int thread_groups = 8;

/// Sizes are published twice: by tile, and summed over runs of tiles. A block then finds its offset with one
/// load a thread, and no block waits for another's offset. A counter holds words, and above them a count of
/// tiles.
struct SizeCounters {
  static constexpr int run_tiles = encode_threads / 2;
  static constexpr int count_shift = 20;
  static_assert(run_tiles * run_tiles >= max_segment_tiles &&
                run_tiles * max_tile_words < (1 << count_shift));

  Word* of_tiles = nullptr;
  Word* of_runs = nullptr;  ///< A segment's runs start at the number of its first tile.

  __device__ void publish(const Segment& segment, int turn, int words) const {
    const Word entry = (1U << count_shift) | words;
    *static_cast<volatile Word*>(of_tiles + segment.tiles_before + turn) = entry;
    atomicAdd(of_runs + segment.tiles_before + (turn / run_tiles), entry);
  }

  /// This thread's share of the words before `turn`. It waits only for blocks with lower numbers, which the
  /// GPU starts first.
  [[nodiscard]] __device__ Word share_before(const Segment& segment, int turn) const {
    const int index = static_cast<int>(threadIdx.x) % run_tiles;
    const bool runs = threadIdx.x < run_tiles;
    if (index >= (runs ? turn / run_tiles : turn % run_tiles)) return 0;
    const volatile Word* counter =
        (runs ? of_runs : of_tiles + (turn - (turn % run_tiles))) + segment.tiles_before + index;
    const Word complete = (runs ? run_tiles : 1U) << count_shift;
    Word entry = *counter;
    while (entry < complete) {
      __nanosleep(64);
      entry = *counter;
    }
    return entry - complete;
  }
};

struct EncodeShared {
  Word words[max_tile_words];
  Group<std::int16_t> levels[thread_groups][encode_threads];  ///< Registers cannot be indexed by position.
  Word counts[encode_warps][32];                              ///< Ones, and above bit 16 larger levels.
  Word largest_sum[encode_warps];
  Word largest_gradient[encode_warps];
  Word largest_residual[encode_warps];
  Word offsets[encode_warps];
};

/// The first element of one of this thread's groups.
__device__ inline int first_of(int group) {
  return (((warp_index() * thread_groups) + group) * 128) + (lane_index() * 4);
}

// The residual is padded with zeros, so a group that starts inside it lies inside it.
__device__ inline Group<float> load_residual(const float* residual, int group, int elements) {
  return first_of(group) < elements ? load_whole_group(residual, first_of(group)) : Group<float>{};
}

__device__ inline void store_residual(const Group<float>& values, float* residual, int group, int elements) {
  if (first_of(group) < elements) *reinterpret_cast<Group<float>*>(residual + first_of(group)) = values;
}

/// A thread's 32 elements.
struct ThreadTile {
  Group<float> sums[thread_groups];
  Word largest_sum = 0;
  Word largest_gradient = 0;

  /// The common case: all loads are in flight together. Leaves largest_sum too high if a sum is not finite.
  template <class T>
  __device__ void add_whole(const T* gradient, const float* residual) {
    Group<T> values[thread_groups];
#pragma unroll
    for (int group = 0; group < thread_groups; ++group) {
      values[group] = load_whole_group(gradient, first_of(group));
      sums[group] = load_whole_group(residual, first_of(group));
    }
#pragma unroll
    for (int index = 0; index < 4 * thread_groups; ++index) {
      const float value = widen(values[index / 4].values[index % 4]);
      note(sums[index / 4].values[index % 4] += value, value);
    }
  }

  /// Any length and alignment. Returns false if it left out a gradient whose sum is not finite.
  template <class T>
  __device__ bool add_any(const T* gradient, const float* residual, int elements) {
    largest_sum = largest_gradient = 0;
    bool finite = true;
#pragma unroll
    for (int group = 0; group < thread_groups; ++group) {
      const int first = first_of(group);
      const Group<T> values = load_group(gradient, first, elements);
      sums[group] = load_residual(residual, group, elements);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        float value = widen(values.values[index]);
        if (magnitude_bits(sums[group].values[index] + value) >= overflow_bits) {
          finite = false;
          value = 0;
        }
        note(sums[group].values[index] += value, value);
      }
    }
    return finite;
  }

  __device__ void note(float sum, float gradient) {
    largest_sum = max(largest_sum, magnitude_bits(sum));
    largest_gradient = max(largest_gradient, magnitude_bits(gradient));
  }
};

/// Decays and clips the residual. Each thread takes the elements that it will load.
__device__ inline void carry_over(const CodecMemory& memory, std::int64_t start, int elements, float clip) {
  float* residual = memory.residuals + start;
  Group<float> owed[thread_groups];
#pragma unroll
  for (int group = 0; group < thread_groups; ++group) owed[group] = load_residual(residual, group, elements);
  double squares = 0;
#pragma unroll
  for (int group = 0; group < thread_groups; ++group) {
    Group<float> dropped{};
    if (memory.dropped != nullptr) dropped = load_residual(memory.dropped + start, group, elements);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float kept = carried(owed[group].values[index], memory.method.decay, clip);
      const float lost = owed[group].values[index] - kept;
      owed[group].values[index] = kept;
      dropped.values[index] += lost;
      squares += static_cast<double>(lost) * lost;
    }
    store_residual(owed[group], residual, group, elements);
    if (memory.dropped != nullptr) store_residual(dropped, memory.dropped + start, group, elements);
  }
  add_over_warp(squares, &memory.totals->dropped_squares);
}

/// A bit for each of a thread's positions.
struct ThreadMasks {
  Word ones = 0;
  Word larger = 0;
  Word negative = 0;
};

/// Rounds, stores the new residual, and leaves this warp's counts and maxima in shared memory.
template <bool TowardZero>
__device__ ThreadMasks round_tile(const ThreadTile& mine, const Plan& plan, float limit, float* residual,
                                  int elements, EncodeShared& shared) {
  ThreadMasks masks;
  float largest_left = 0;
#pragma unroll
  for (int group = 0; group < thread_groups; ++group) {
    Group<float> left;
    Group<std::int16_t> levels;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float sum = mine.sums[group].values[index];
      const float level = level_of(sum, plan.inverse_step, limit, TowardZero);
      left.values[index] = residual_of(sum, level, plan.step);
      largest_left = fmaxf(largest_left, fabsf(left.values[index]));
      levels.values[index] = static_cast<std::int16_t>(bits_of(level + integer_grid));
      const Word bit = 1U << ((4 * group) + index);
      if (fabsf(level) == 1) masks.ones |= bit;
      if (fabsf(level) > 1) masks.larger |= bit;
      if (level < 0) masks.negative |= bit;
    }
    store_residual(left, residual, group, elements);
    shared.levels[group][threadIdx.x] = levels;
  }
  shared.counts[warp_index()][lane_index()] = __popc(masks.ones) | (__popc(masks.larger) << 16);
  const Word largest_sum = warp_max(mine.largest_sum);
  const Word largest_gradient = warp_max(mine.largest_gradient);
  const Word largest_residual = warp_max(bits_of(largest_left));
  if (lane_index() == 0) {
    shared.largest_sum[warp_index()] = largest_sum;
    shared.largest_gradient[warp_index()] = largest_gradient;
    shared.largest_residual[warp_index()] = largest_residual;
  }
  return masks;
}

__device__ inline Word largest_of(const Word (&of_warps)[encode_warps]) {
  return max(max(of_warps[0], of_warps[1]), max(of_warps[2], of_warps[3]));
}

struct RankedTile {
  TileShape shape;
  Word ranks;  ///< Entries before this thread's, packed like the counts.
};

__device__ inline RankedTile rank_tile(const Plan& plan, float limit, const EncodeShared& shared) {
  Word in_lane = 0;
  Word in_earlier_warps = 0;
#pragma unroll
  for (int warp = 0; warp < encode_warps; ++warp) {
    if (warp == warp_index()) in_earlier_warps = in_lane;
    in_lane += shared.counts[warp][lane_index()];
  }
  const Word inclusive = warp_scan(in_lane);
  const Word total = __shfl_sync(whole_warp, inclusive, 31);
  const float top_level =
      level_of(float_of(largest_of(shared.largest_sum)), plan.inverse_step, limit, plan.toward_zero);
  return {TileShape::of_levels(static_cast<int>(total & 0xFFFFU), static_cast<int>(total >> 16),
                               static_cast<int>(top_level)),
          inclusive - in_lane + in_earlier_warps};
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

struct PlacedTile {
  int turn;
  int tile;
  TileShape shape;
  int wanted_words;
  int offset;
  bool kept;
};

/// One thread enters the tile in the directory, the segment's outcome and the totals.
__device__ inline void record(const CodecMemory& memory, const Segment& segment, const Plan& plan,
                              const PlacedTile& placed, const EncodeShared& shared, Word* slot,
                              Outcome& outcome) {
  Totals& totals = *memory.totals;
  const int words = placed.shape.words();
  if (placed.turn == 0) {
    slot[Segment::step_at] = bits_of(plan.step);
    slot[Segment::first_tile_at] = plan.first_tile;
    if (plan.clip_by_guard) atomicAdd(&totals.guard_clips, Counter{1});
  }
  if (placed.kept) {
    list_in_directory(segment, slot, placed.tile, placed.shape, placed.offset);
    atomicAdd(&totals.entries, static_cast<Counter>(placed.shape.ones) + placed.shape.larger);
    atomicAdd(&totals.used_words, static_cast<Counter>(words));
  } else {
    if (placed.offset <= segment.capacity) outcome.first_deferred_tile = placed.tile;
    if (words > 0) atomicAdd(&totals.deferred_tiles, Counter{1});
  }
  atomicAdd(&outcome.wanted_words, static_cast<Word>(placed.wanted_words));
  atomicMax(&outcome.largest_gradient_bits, largest_of(shared.largest_gradient));
  atomicMax(&outcome.largest_owed_bits,
            largest_of(placed.kept ? shared.largest_residual : shared.largest_sum));
}

template <bool TowardZero>
__global__ void __launch_bounds__(encode_threads, 6)
    encode_kernel(const __grid_constant__ CodecMemory memory, const __grid_constant__ Batch batch,
                  const SizeCounters counters, Word* message) {
  __shared__ EncodeShared shared;
  const int index = memory.segment_of_tile[batch.first_tile + blockIdx.x];
  const Segment segment = memory.segments[index];
  const Plan plan = memory.states[index].plan;
  const int turn = batch.first_tile + static_cast<int>(blockIdx.x) - segment.tiles_before;
  const int tile = segment.tile_in_turn(plan.first_tile, turn);
  const int elements = segment.elements_in(tile);
  const int start = tile * tile_elements;
  float* residual = memory.residuals + segment.residual + start;
  Word* slot = message + segment.slot;

  if (plan.clip > 0 || memory.method.decay < 1)
    carry_over(memory, segment.residual + start, elements, plan.clip);
  ThreadTile mine;
  with_gradient_type(batch.dtype_of(segment), [&](auto type) {
    const auto* gradient = batch.elements_of<const decltype(type)>(segment) + start;
    const bool whole = elements == tile_elements && holds_groups(gradient);
    if (whole) mine.add_whole(gradient, residual);
    if (whole && mine.largest_sum < overflow_bits) return;
    if (!mine.add_any(gradient, residual, elements)) {
      atomicOr(&reinterpret_cast<MessageHeader*>(message)->flags, not_finite_flag);
    }
  });
  if (segment.raw()) {
#pragma unroll
    for (int group = 0; group < thread_groups; ++group) {
      store_group(mine.sums[group], reinterpret_cast<float*>(slot), first_of(group), elements);
    }
    return;
  }

  ThreadMasks masks;
  const auto round_to = [&](const Plan& with, int limit) {
    masks = round_tile<TowardZero>(mine, with, static_cast<float>(limit), residual, elements, shared);
    __syncthreads();
    return rank_tile(with, static_cast<float>(limit), shared);
  };
  RankedTile ranked = round_to(plan, plan.level_limit);
  const int wanted_words = ranked.shape.words();
  if (turn == 0 && wanted_words > segment.capacity) {
    __syncthreads();
    // Read again, or the compiler would keep the first trip's products in registers for this rare one.
    ranked = round_to(memory.states[index].plan, level_limit_to_fit(ranked.shape, segment.capacity));
  }
  const int words = ranked.shape.words();
  if (threadIdx.x == 0) counters.publish(segment, turn, words);

  for (auto word = static_cast<int>(threadIdx.x); word < words; word += encode_threads)
    shared.words[word] = 0;
  __syncthreads();
  pack_list<false>(ranked.shape.ones_list(), masks.ones, masks.negative,
                   static_cast<int>(ranked.ranks & 0xFFFFU), shared);
  pack_list<true>(ranked.shape.larger_list(), masks.larger, masks.negative,
                  static_cast<int>(ranked.ranks >> 16), shared);
  const Word words_before = warp_sum(counters.share_before(segment, turn));
  if (lane_index() == 0) shared.offsets[warp_index()] = words_before;
  __syncthreads();

  const auto offset =
      static_cast<int>(shared.offsets[0] + shared.offsets[1] + shared.offsets[2] + shared.offsets[3]);
  const bool kept = offset + words <= segment.capacity;
  if (kept) {
    Word* target = slot + segment.payload_at() + offset;
    for (auto word = static_cast<int>(threadIdx.x); word < words; word += encode_threads)
      target[word] = shared.words[word];
  } else {
#pragma unroll
    for (int group = 0; group < thread_groups; ++group)
      store_residual(mine.sums[group], residual, group, elements);
  }
  if (threadIdx.x == encode_threads - 1) {
    record(memory, segment, plan, {turn, tile, ranked.shape, wanted_words, offset, kept}, shared, slot,
           memory.states[index].outcome);
  }
}

}  // namespace gradwire::native::gpu
