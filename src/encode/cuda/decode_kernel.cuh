#pragma once

// A block of two warps sums one tile of all messages in shared memory, message by message, and writes it
// once.

#include <cuda_pipeline_primitives.h>

#include "encode/backend.hpp"
#include "encode/cuda/batch.cuh"
#include "encode/cuda/warp.cuh"

namespace gradwire::native::gpu {

inline constexpr int decode_threads = 64;
/// How many messages' tiles are looked up and fetched together.
inline constexpr int round_messages = 16;

struct Messages {
  const Word* words = nullptr;
  int count = 0;
  float scale = 1;
  int staging_words = 0;  ///< The launch's dynamic shared memory.
};

/// One message's tile. Its lists count bits from the aligned group of words in which it starts.
struct alignas(16) Part {
  List ones;
  List larger;
  float weight;
  int staged_at;  ///< In groups of four words; -1 if it is read from global memory.
  const Group<Word>* source;
  int groups;
};

/// A thread's slice of a list covers about 64 positions, so this keeps it near its own bank.
__device__ inline float& sum_at(float* sums, Word position) {
  return *reinterpret_cast<float*>(reinterpret_cast<char*>(sums) + (((position * 4097) >> 4) & 0x3FFCU));
}

/// The 32 bits from bit `start` on.
__device__ inline Word window(const Word* words, Word start) {
  return __funnelshift_r(words[start / 32], words[(start / 32) + 1], start);
}

/// A thread's equal share of a list's upper part. Only a bitmap's share is longer than 32 bits.
struct Slice {
  Word low = 0;
  Word high = 0;
  int first = 0;

  __device__ Slice(const Word* words, const List& list) {
    const int width = (list.upper_bits() + decode_threads - 1) / decode_threads;
    first = width * static_cast<int>(threadIdx.x);
    const int bits = min(width, list.upper_bits() - first);
    if (bits <= 0) return;
    low = window(words, list.upper_start + first) & (0xFFFFFFFFU >> max(32 - bits, 0));
    if (bits > 32) high = window(words, list.upper_start + first + 32);
  }
  [[nodiscard]] __device__ Word entries() const { return __popc(low) + __popc(high); }
};

/// Adds the entries whose upper bits are in `bits`, `Width` at a time. Their positions differ, so loads need
/// not wait for stores. `Width` fields must fit 32 bits.
template <int Width, bool Larger>
__device__ void add_entries(const Word* words, const List& list, Word bits, int first, int rank, float weight,
                            float* sums) {
  const int rank_weight = list.low_bits == 0 ? 0 : 1;
  const Word low_mask = (1U << list.low_bits) - 1;
  Word field_start = list.fields_start + (rank * list.field_bits);
  int base = first - 1 - (rank * rank_weight);
  while (bits != 0) {
    Word fields = window(words, field_start);
    field_start += Width * list.field_bits;
    float* targets[Width];
    float values[Width];
    bool present[Width];
#pragma unroll
    for (int entry = 0; entry < Width; ++entry) {
      present[entry] = bits != 0;
      const Word high = base + __ffs(static_cast<int>(bits));
      targets[entry] = &sum_at(sums, (high << list.low_bits) | ((fields >> 1) & low_mask));
      const float signed_weight = float_of(bits_of(weight) ^ (fields << 31));
      const float sum = present[entry] ? *targets[entry] : 0;
      if constexpr (Larger) {
        const Word magnitude = (fields & ((1U << list.field_bits) - 1)) >> (list.low_bits + 1);
        values[entry] = fmaf(static_cast<float>(magnitude + 2), signed_weight, sum);
      } else {
        values[entry] = sum + signed_weight;
      }
      bits &= bits - 1;
      fields >>= list.field_bits;
      base -= rank_weight;
    }
#pragma unroll
    for (int entry = 0; entry < Width; ++entry) {
      if (present[entry]) *targets[entry] = values[entry];
    }
  }
}

template <bool Larger>
__device__ void add_list(const Word* words, const List& list, const Slice& slice, int rank, float weight,
                         float* sums) {
  constexpr int wide = Larger ? 2 : 4;
  // A bitmap's fields have at most 16 bits, so it never takes this branch.
  if (list.count < decode_threads || wide * list.field_bits > 32) {
    add_entries<1, Larger>(words, list, slice.low, slice.first, rank, weight, sums);
    return;
  }
  add_entries<wide, Larger>(words, list, slice.low, slice.first, rank, weight, sums);
  if (list.low_bits == 0) {
    add_entries<wide, Larger>(words, list, slice.high, slice.first + 32, rank + __popc(slice.low), weight,
                              sums);
  }
}

/// Returns false, having added nothing, if this warp's bits outnumber the tile's entries.
__device__ __forceinline__ bool add_part(const Word* words, const Part& part, float* sums) {
  const Slice ones(words, part.ones);
  const Slice larger(words, part.larger);
  const Word counts = ones.entries() | (larger.entries() << 16);
  const Word inclusive = warp_scan(counts);
  const Word total = __shfl_sync(whole_warp, inclusive, 31);
  if ((total & 0xFFFFU) > static_cast<Word>(part.ones.count) ||
      (total >> 16) > static_cast<Word>(part.larger.count)) {
    return false;
  }
  // The second warp counts from the end of each list, so the two need not talk.
  const Word skipped = warp_index() == 0 ? 0 : (part.ones.count | (part.larger.count << 16)) - total;
  const Word ranks = skipped + inclusive - counts;
  add_list<false>(words, part.ones, ones, static_cast<int>(ranks & 0xFFFFU), part.weight, sums);
  add_list<true>(words, part.larger, larger, static_cast<int>(ranks >> 16), part.weight, sums);
  return true;
}

/// The first warp looks the tile up in `count` messages, a lane for each. Returns false for a damaged slot.
__device__ inline bool find_parts(const Word* slot, int count, const Messages& messages,
                                  const Segment& segment, int tile, Part* parts) {
  const bool active = lane_index() < count;
  const FoundTile found = active ? find_tile(segment, slot, tile) : FoundTile{};
  const Word* start = slot + found.start;
  const auto skew = static_cast<int>((reinterpret_cast<std::uintptr_t>(start) / sizeof(Word)) % 4);
  const int words = found.shape.words();
  const int groups = words == 0 ? 0 : ((skew + words) / 4) + 1;
  const auto end = static_cast<int>(warp_scan(groups));
  if (!active) return true;
  const List ones = list_at(32 * skew, found.shape.ones, 0);
  parts[lane_index()] = {ones,
                         list_at(ones.end(), found.shape.larger, found.shape.level_bits),
                         found.step * messages.scale,
                         4 * end <= messages.staging_words ? end - groups : -1,
                         reinterpret_cast<const Group<Word>*>(start - skew),
                         groups};
  return found.valid;
}

/// Returns 0, or 1 + the number of a message that this thread found damaged.
__device__ inline int add_messages(const CodecMemory& memory, const Messages& messages,
                                   const Segment& segment, int tile, float* sums) {
  __shared__ Part parts[round_messages];
  extern __shared__ Group<Word> staging[];
  int damaged = 0;
  for (int first = 0; first < messages.count; first += round_messages) {
    const int count = min(round_messages, messages.count - first);
    if (warp_index() == 0) {
      const Word* slot =
          messages.words + ((first + min(lane_index(), count - 1)) * memory.message_words) + segment.slot;
      if (!find_parts(slot, count, messages, segment, tile, parts)) damaged = first + lane_index() + 1;
    }
    __syncthreads();
    for (int index = warp_index(); index < count; index += decode_threads / 32) {
      const Part& part = parts[index];
      if (part.staged_at < 0) continue;
      for (int group = lane_index(); group < part.groups; group += 32) {
        __pipeline_memcpy_async(&staging[part.staged_at + group], part.source + group, sizeof(Group<Word>));
      }
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    for (int index = 0; index < count; ++index) {
      const Part part = parts[index];
      const bool sound = part.staged_at >= 0 ? add_part(staging[part.staged_at].values, part, sums)
                                             : add_part(part.source->values, part, sums);
      if (!sound) damaged = first + index + 1;
      __syncthreads();
    }
  }
  return damaged;
}

__device__ inline void add_raw(const CodecMemory& memory, const Messages& messages, const Segment& segment,
                               float* sums) {
  __syncthreads();
  for (auto element = static_cast<int>(threadIdx.x); element < segment.elements; element += decode_threads) {
    const Word* value = messages.words + segment.slot + element;
    float sum = 0;
    for (int index = 0; index < messages.count; ++index) {
      sum = fmaf(float_of(value[index * memory.message_words]), messages.scale, sum);
    }
    sum_at(sums, transposed(element)) = sum;
  }
}

__device__ inline const MessageHeader& header_of(const CodecMemory& memory, const Messages& messages,
                                                 int index) {
  return *reinterpret_cast<const MessageHeader*>(messages.words + (index * memory.message_words));
}

/// One thread of a step tells the host of the first bad header, or counts a skipped step.
__device__ inline void report_headers(const CodecMemory& memory, const Messages& messages) {
  for (int index = 0; index < messages.count; ++index) {
    const HeaderVerdict verdict =
        check_header(header_of(memory, messages, index), header_of(memory, messages, 0), memory.layout_hash);
    if (verdict.fault == HeaderFault::none) continue;
    memory.faults->header = verdict;
    __threadfence_system();
    memory.faults->bad_header = index + 1;
    return;
  }
  ++memory.totals->skipped_steps;
}

struct HeaderFindings {
  bool refused = false;
  bool not_finite = false;
};

/// Of this thread's share of the messages. The second warp goes first, while the other looks the tile up.
__device__ inline HeaderFindings check_headers(const CodecMemory& memory, const Messages& messages) {
  HeaderFindings findings;
  for (auto index = static_cast<int>(threadIdx.x ^ 32U); index < messages.count; index += decode_threads) {
    const MessageHeader header = header_of(memory, messages, index);
    const MessageHeader first = header_of(memory, messages, 0);
    findings.refused |= check_header(header, first, memory.layout_hash).fault != HeaderFault::none;
    findings.not_finite |= (header.flags & not_finite_flag) != 0;
  }
  return findings;
}

/// A lane's positions hold the same columns of rows i and i + 16 side by side.
template <class T>
__device__ void store_sums(const float* sums, T* result, int elements) {
#pragma unroll
  for (int pair = 0; pair < 8; ++pair) {
    const int row = (warp_index() * 8) + pair;
    Group<T> upper;
    Group<T> lower;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float2 both = reinterpret_cast<const float2*>(sums)[(((4 * row) + index) * 32) + lane_index()];
      upper.values[index] = narrow<T>(both.x);
      lower.values[index] = narrow<T>(both.y);
    }
    const int first = (row * 128) + (lane_index() * 4);
    store_group(upper, result, first, elements);
    store_group(lower, result, first + (tile_elements / 2), elements);
  }
}

/// Replaces the sums by NaN. `dropped`, if not null, gets them first.
__device__ inline void withhold(float* sums, float* dropped, int elements) {
  for (auto element = static_cast<int>(threadIdx.x); element < elements; element += decode_threads) {
    float& sum = sum_at(sums, transposed(element));
    if (dropped != nullptr) dropped[element] += sum;
    sum = float_of(nan_bits);
  }
  __syncthreads();
}

/// Launched with one block even if there are no tiles, so that headers are always checked.
__global__ void __launch_bounds__(decode_threads)
    decode_kernel(const __grid_constant__ CodecMemory memory, const __grid_constant__ Batch batch,
                  const Messages messages) {
  __shared__ Group<float> sum_groups[tile_elements / 4];
  float* sums = sum_groups[0].values;
  const int number = batch.first_tile + static_cast<int>(blockIdx.x);
  const Segment segment = batch.tiles > 0 ? memory.segments[memory.segment_of_tile[number]] : Segment{};
  const int tile = number - segment.tiles_before;
  const HeaderFindings findings = check_headers(memory, messages);
#pragma unroll
  for (int index = 0; index < tile_elements / 4; index += decode_threads)
    sum_groups[index + threadIdx.x] = {};

  int damaged = 0;
  if (segment.raw()) {
    add_raw(memory, messages, segment, sums);
  } else {
    damaged = add_messages(memory, messages, segment, tile, sums);
  }

  const int start = tile * tile_elements;
  const int elements = segment.elements_in(tile);
  if (__syncthreads_or(findings.refused || findings.not_finite || damaged != 0) != 0) {
    const bool refused = __syncthreads_or(findings.refused) != 0;
    const bool not_finite = __syncthreads_or(findings.not_finite) != 0;
    const bool sound = __syncthreads_or(damaged) == 0 && !refused;
    if (damaged != 0 && !refused) memory.faults->damaged_tile = damaged;
    if ((refused || not_finite) && number == 0 && threadIdx.x == 0) report_headers(memory, messages);
    withhold(sums, sound && memory.dropped != nullptr ? memory.dropped + segment.residual + start : nullptr,
             elements);
  }
  if (batch.tiles == 0) return;
  with_gradient_type(batch.dtype_of(segment), [&](auto type) {
    store_sums(sums, batch.elements_of<decltype(type)>(segment) + start, elements);
  });
}

}  // namespace gradwire::native::gpu
