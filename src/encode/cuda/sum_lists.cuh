#pragma once

// Adding one list of a tile to the tile's sums in shared memory. Whatever a list's bits, reads stay within a
// word of its end and writes within the sums.

#include "encode/cuda/warp.cuh"

namespace gradwire::native::gpu {

inline constexpr int decode_threads = 64;

/// A thread's slice of a list covers about 64 positions, so this offset in bytes keeps it near its own bank.
__device__ inline Word place_of(Word position) { return ((position * 4097) >> 4) & 0x3FFCU; }

__device__ inline float& sum_at(float* sums, Word place) {
  return *reinterpret_cast<float*>(reinterpret_cast<char*>(sums) + place);
}

/// The 32 bits from bit `start` on.
__device__ inline Word window(const Word* words, Word start) {
  return __funnelshift_r(words[start / 32], words[(start / 32) + 1], start);
}

/// One of `Shares` equal shares of a list's upper part; only a bitmap's is longer than 32 bits.
template <int Shares>
struct Slice {
  Word low = 0;
  Word high = 0;
  int first = 0;

  __device__ Slice(const Word* words, const List& list, int share) {
    const int width = static_cast<int>(static_cast<Word>(list.upper_bits() + Shares - 1) / Shares);
    first = width * share;
    const int bits = min(width, list.upper_bits() - first);
    if (bits <= 0) return;
    low = window(words, list.upper_start + first) & (0xFFFFFFFFU >> max(32 - bits, 0));
    if (bits > 32) high = window(words, list.upper_start + first + 32);
  }

  [[nodiscard]] __device__ Word entries() const { return __popc(low) + __popc(high); }
};

/// Calls visit(rank, position, level) for each entry whose upper bit is in `bits`.
template <class Visit>
__device__ void for_each_entry(const Word* words, const List& list, int lowest_level, Word bits, int first,
                               int rank, Visit visit) {
  const int rank_weight = list.low_bits == 0 ? 0 : 1;
  const Word low_mask = (1U << list.low_bits) - 1;
  const Word field_mask = (1U << list.field_bits) - 1;
  for (; bits != 0; bits &= bits - 1, ++rank) {
    const Word field = window(words, list.fields_start + (rank * list.field_bits)) & field_mask;
    const Word high = first + __ffs(static_cast<int>(bits)) - 1 - (rank * rank_weight);
    const int size = lowest_level + static_cast<int>(field >> (list.low_bits + 1));
    visit(rank, (high << list.low_bits) | ((field >> 1) & low_mask), (field & 1U) != 0 ? -size : size);
  }
}

/// The inner loop at usual budgets: levels of 1, four at a time. Positions differ, so loads need not wait for
/// stores, and constant widths halve the integer work.
template <int LowBits>
__device__ void add_ones(const Word* words, int fields_start, Word bits, int first, int rank, float weight,
                         float* sums) {
  constexpr int width = 4;
  constexpr int field_bits = LowBits + 1;
  constexpr int rank_weight = LowBits == 0 ? 0 : 1;
  constexpr Word spread = 4097U << LowBits;
  constexpr Word low_places = ((1U << LowBits) - 1) << 8;
  Word start = fields_start + (rank * field_bits);
  Word base = (first - 1 - (rank * rank_weight)) * spread;
  Word next_fields = bits != 0 ? window(words, start) : 0;
  for (; bits != 0; base -= width * rank_weight * spread) {
    const Word fields = next_fields;
    float* targets[width];
    float values[width];
    bool present[width];
#pragma unroll
    for (int entry = 0; entry < width; ++entry) {
      const int shift = entry * field_bits;
      const Word high = (__ffs(static_cast<int>(bits)) * spread) + base - (entry * rank_weight * spread);
      const Word low = shift <= 7 ? fields << max(7 - shift, 0) : fields >> max(shift - 7, 0);
      targets[entry] = &sum_at(sums, ((high >> 4) & 0x3FFCU) | (low & low_places));
      present[entry] = bits != 0;
      values[entry] = float_of(bits_of(weight) ^ ((fields << (31 - shift)) & 0x80000000U));
      if (present[entry]) values[entry] += *targets[entry];
      bits &= bits - 1;
    }
    // The compiler cannot move this load above the stores itself.
    start += width * field_bits;
    if (bits != 0) next_fields = window(words, start);
#pragma unroll
    for (int entry = 0; entry < width; ++entry) {
      if (present[entry]) *targets[entry] = values[entry];
    }
  }
}

/// Adds a thread's slice of a list, whose first entry has this `rank`.
template <bool Larger>
__device__ void add_slice(const Word* words, const List& list, const Slice<decode_threads>& slice, int rank,
                          float weight, float* sums) {
  const auto add = [&](Word bits, int first, int first_rank) {
    for_each_entry(words, list, Larger ? 2 : 1, bits, first, first_rank,
                   [&](int /*rank*/, Word position, int level) {
                     float& sum = sum_at(sums, place_of(position));
                     sum = fmaf(static_cast<float>(level), weight, sum);
                   });
  };
  if (list.count >= bitmap_entries) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const Word bits = half == 0 ? slice.low : slice.high;
      const int first_rank = rank + (half * __popc(slice.low));
      if constexpr (Larger) {
        add(bits, slice.first + (32 * half), first_rank);
      } else {
        add_ones<0>(words, list.fields_start, bits, slice.first + (32 * half), first_rank, weight, sums);
      }
    }
  } else if (Larger || list.low_bits > 4 || list.count == 0) {
    add(slice.low, slice.first, rank);
  } else if (list.low_bits == 2) {
    add_ones<2>(words, list.fields_start, slice.low, slice.first, rank, weight, sums);
  } else if (list.low_bits == 3) {
    add_ones<3>(words, list.fields_start, slice.low, slice.first, rank, weight, sums);
  } else {
    add_ones<4>(words, list.fields_start, slice.low, slice.first, rank, weight, sums);
  }
}

/// The whole block adds a tile's lists. Returns how many bits this warp found in each, 16 bits apart, and
/// adds nothing if they outnumber their entries.
__device__ inline Word add_lists(const Word* words, const List ones, const List larger, float weight,
                                 float* sums) {
  const Slice<decode_threads> one_slice(words, ones, static_cast<int>(threadIdx.x));
  const Slice<decode_threads> larger_slice(words, larger, static_cast<int>(threadIdx.x));
  // One scan serves both lists.
  const Word mine = one_slice.entries() | (larger_slice.entries() << 16);
  const Word inclusive = warp_scan(mine);
  const Word total = __shfl_sync(whole_warp, inclusive, 31);
  if ((total & 0xFFFFU) > static_cast<Word>(ones.count) || (total >> 16) > static_cast<Word>(larger.count))
    return total;
  // The second warp counts from the end of each list, so the two need not talk.
  const Word ranks = (warp_index() == 0 ? 0 : (ones.count | (larger.count << 16)) - total) + inclusive - mine;
  add_slice<false>(words, ones, one_slice, static_cast<int>(ranks & 0xFFFFU), weight, sums);
  add_slice<true>(words, larger, larger_slice, static_cast<int>(ranks >> 16), weight, sums);
  return total;
}

/// A short list would leave most of the block idle. So teams of a few lanes unpack the short lists of several
/// messages at once, into words that hold a level above a place.
inline constexpr int team_lanes = 8;
inline constexpr int max_short_entries = 127;

/// Every lane of the warp calls it, with its team's list. Returns false if the bits contradict the count.
__device__ inline bool unpack_short_list(const Word* words, const List& list, int lowest_level,
                                         Word* entries) {
  const int lane = lane_index() % team_lanes;
  const Slice<team_lanes> slice(words, list, lane);
  const Word mine = __popc(slice.low);
  const Word inclusive = warp_scan<team_lanes>(mine);
  if (__shfl_sync(whole_warp, inclusive, lane_index() | (team_lanes - 1)) != static_cast<Word>(list.count)) {
    for (int rank = lane; rank < list.count; rank += team_lanes) entries[rank] = 0;
    return false;
  }
  for_each_entry(words, list, lowest_level, slice.low, slice.first, static_cast<int>(inclusive - mine),
                 [&](int rank, Word position, int level) {
                   entries[rank] = (static_cast<Word>(level) << 16) | place_of(position);
                 });
  return true;
}

__device__ inline void add_unpacked(const Word* entries, int count, float weight, float* sums) {
#pragma unroll
  for (int first = 0; first < max_short_entries; first += decode_threads) {
    if (first + static_cast<int>(threadIdx.x) >= count) return;
    const Word entry = entries[first + threadIdx.x];
    float& sum = sum_at(sums, entry & 0xFFFFU);
    sum = fmaf(static_cast<float>(static_cast<int>(entry) >> 16), weight, sum);
  }
}

}  // namespace gradwire::native::gpu
