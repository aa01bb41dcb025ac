#pragma once

// A block of two warps sums one tile of all messages in shared memory, message by message, and writes it
// once.

#include <cuda_pipeline_primitives.h>

#include "core/cuda/overlap.cuh"
#include "encode/codec_memory.hpp"
#include "encode/cuda/batch.cuh"
#include "encode/cuda/sum_lists.cuh"

namespace gradwire::native::gpu {

/// How many messages' tiles are looked up and fetched together.
inline constexpr int messages_at_once = decode_threads / team_lanes;

struct Messages {
  const Word* words = nullptr;
  int count = 0;
  float scale = 1;
  HeaderPolicy headers{};
  // The launch's dynamic shared memory: copies of a round's tiles, then its unpacked lists.
  int staging_groups = 0;
  int unpacked_words = 0;
  int groups_per_tile = 0;  ///< A tile's average share of a message.
};

/// One message's tile. Its lists count bits from the aligned group of words in which it starts.
struct alignas(16) Part {
  int counts[2];       ///< The number of ones, and of larger levels.
  int unpacked_at[2];  ///< -1 for a list that is not unpacked.
  float weight;
  int staged_groups;  ///< 0 if it is read from global memory.
  const Word* words;
  const Group<Word>* source;
  List lists[2];
  Word found[2];  ///< By each warp, in the lists that are not unpacked.
};

/// The first warp looks the tile up in `count` messages, a lane for each. Returns false for a damaged slot.
__device__ inline bool find_parts(const Word* slot, int count, const Messages& messages,
                                  const Segment& segment, int tile, Group<Word>* staging, Part* parts) {
  const FoundTile found = lane_index() < count ? find_tile(segment, slot, tile) : FoundTile{};
  const Word* start = slot + found.start;
  const auto skew = static_cast<int>((reinterpret_cast<std::uintptr_t>(start) / sizeof(Word)) % 4);
  const List ones = list_at(32 * skew, found.shape.ones, 0);
  const List larger = list_at(ones.end(), found.shape.larger, found.shape.level_bits);
  const int groups = ones.count + larger.count == 0 ? 0 : ((larger.end() + 31) / 128) + 1;
  const int short_ones = ones.count <= max_short_entries ? ones.count : 0;
  const int short_larger = larger.count <= max_short_entries ? larger.count : 0;
  const Word ends = warp_scan<messages_at_once>(groups | ((short_ones + short_larger) << 16));
  if (lane_index() >= messages_at_once) return true;

  const auto staged_end = static_cast<int>(ends & 0xFFFFU);
  const auto unpacked_end = static_cast<int>(ends >> 16);
  const bool staged = staged_end <= messages.staging_groups;
  const bool unpacked = unpacked_end <= messages.unpacked_words;
  parts[lane_index()] = {{ones.count, larger.count},
                         {unpacked && short_ones > 0 ? unpacked_end - short_larger - short_ones : -1,
                          unpacked && short_larger > 0 ? unpacked_end - short_larger : -1},
                         found.step_size * messages.scale,
                         staged ? groups : 0,
                         staged ? staging[staged_end - groups].values : start - skew,
                         reinterpret_cast<const Group<Word>*>(start - skew),
                         {ones, larger},
                         {0, 0}};
  return found.valid || lane_index() >= count;
}

/// Each team copies its message's tile, and unpacks its short lists. Returns false if one is damaged.
__device__ inline bool prepare_part(const Part& part, Group<Word>* staging, Word* unpacked) {
  const int groups = part.staged_groups;
  if (groups > 0) {
    Group<Word>* copy = staging + (reinterpret_cast<const Group<Word>*>(part.words) - staging);
    const Group<Word>* source = part.source;
    for (int group = lane_index() % team_lanes; group < groups; group += team_lanes) {
      __pipeline_memcpy_async(copy + group, source + group, sizeof(Group<Word>));
    }
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncwarp();
  bool sound = true;
#pragma unroll 1
  for (int kind = 0; kind < 2; ++kind) {
    const int at = part.unpacked_at[kind];
    if (__ballot_sync(whole_warp, at >= 0) == 0) continue;
    sound &=
        unpack_short_list(part.words, at >= 0 ? part.lists[kind] : List{}, kind + 1, unpacked + max(at, 0));
  }
  return sound;
}

__device__ inline void add_part(Part& part, const Word* unpacked, float* sums) {
  bool whole_lists = false;
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    if (part.unpacked_at[kind] >= 0) {
      add_unpacked(unpacked + part.unpacked_at[kind], part.counts[kind], part.weight, sums);
    } else {
      whole_lists |= part.counts[kind] > 0;
    }
  }
  if (!whole_lists) return;
  const Word found = add_lists(part.words, part.unpacked_at[0] < 0 ? part.lists[0] : List{},
                               part.unpacked_at[1] < 0 ? part.lists[1] : List{}, part.weight, sums);
  if (lane_index() == 0) part.found[warp_index()] = found;
}

/// After add_part: whether the upper parts agree with their counts, and name no position past the tile.
__device__ inline bool is_sound(const Part& part) {
  const Word found = part.found[0] + part.found[1];
  bool sound = true;
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    const List& list = part.lists[kind];
    if (part.unpacked_at[kind] < 0)
      sound &= ((found >> (16 * kind)) & 0xFFFFU) == static_cast<Word>(list.count);
    if (list.low_bits > 0) sound &= (window(part.words, list.fields_start - 1) & 1U) == 0;
  }
  return sound;
}

/// Returns 0, or 1 + the number of a message that this thread found damaged.
__device__ inline int add_messages(const CodecMemory& memory, const Messages& messages,
                                   const Segment& segment, int tile, float* sums) {
  __shared__ Part parts[messages_at_once];
  extern __shared__ Group<Word> staging[];
  Word* unpacked = staging[messages.staging_groups].values;
  const int team = static_cast<int>(threadIdx.x) / team_lanes;
  int damaged = 0;
  for (int first = 0; first < messages.count; first += messages_at_once) {
    const int count = min(messages_at_once, messages.count - first);
    if (warp_index() == 0) {
      const Word* slot =
          messages.words + ((first + min(lane_index(), count - 1)) * memory.message_words) + segment.slot;
      if (!find_parts(slot, count, messages, segment, tile, staging, parts))
        damaged = first + lane_index() + 1;
    }
    __syncthreads();
    if (!prepare_part(parts[team], staging, unpacked)) damaged = first + team + 1;
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      add_part(parts[index], unpacked, sums);
      __syncthreads();
    }
    // The lane that writes a part in the next round.
    const auto mine = static_cast<int>(threadIdx.x);
    if (mine < count && !is_sound(parts[mine])) damaged = first + mine + 1;
  }
  return damaged;
}

__device__ inline void add_raw(const CodecMemory& memory, const Messages& messages, const Segment& segment,
                               float* sums) {
  // All of a message's loads are in flight together; one at a time, this block would outlast a bucket's
  // others.
  constexpr int loads = max_raw_elements / decode_threads;
  float mine[loads]{};
  for (int index = 0; index < messages.count; ++index) {
    const Word* values = messages.words + (index * memory.message_words) + segment.slot;
#pragma unroll
    for (int load = 0; load < loads; ++load) {
      const int element = (load * decode_threads) + static_cast<int>(threadIdx.x);
      mine[load] =
          fmaf(element < segment.elements ? float_of(values[element]) : 0, messages.scale, mine[load]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int load = 0; load < loads; ++load) {
    sum_at(sums, place_of(transposed((load * decode_threads) + static_cast<int>(threadIdx.x)))) = mine[load];
  }
}

__device__ inline const MessageHeader& header_of(const CodecMemory& memory, const Messages& messages,
                                                 int index) {
  return *reinterpret_cast<const MessageHeader*>(messages.words + (index * memory.message_words));
}

/// One thread of a step tells the host of the first bad header, or counts a skipped step.
__device__ inline void report_headers(const CodecMemory& memory, const Messages& messages) {
  for (int index = 0; index < messages.count; ++index) {
    const HeaderCheck check =
        check_header(header_of(memory, messages, index), header_of(memory, messages, 0), memory.layout_hash);
    if (check.fault == HeaderFault::none) continue;
    memory.faults->header = check;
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

/// Checks this thread's share of the messages. The second warp goes first, while the other looks the tile up.
__device__ inline HeaderFindings check_headers(const CodecMemory& memory, const Messages& messages) {
  if (messages.headers.checked_by_caller) return {.not_finite = messages.headers.withholds()};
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
template <class T, bool Whole>
__device__ void store_sums(const float* sums, T* result, int elements) {
  constexpr int unrolled = Whole ? 8 : 1;
#pragma unroll unrolled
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
    if constexpr (Whole) {
      *reinterpret_cast<Group<T>*>(result + first) = upper;
      *reinterpret_cast<Group<T>*>(result + first + (tile_elements / 2)) = lower;
    } else {
      store_group(upper, result, first, elements);
      store_group(lower, result, first + (tile_elements / 2), elements);
    }
  }
}

/// Replaces the sums by NaN. `dropped`, if not null, gets `weight` times them first.
__device__ inline void withhold(float* sums, float* dropped, float weight, int elements) {
  for (auto element = static_cast<int>(threadIdx.x); element < elements; element += decode_threads) {
    float& sum = sum_at(sums, place_of(transposed(element)));
    if (dropped != nullptr) dropped[element] += weight * sum;
    sum = float_of(nan_bits);
  }
  __syncthreads();
}

/// Otherwise a block would wait for memory twice: for its directories, and then for its tiles.
__device__ inline void prefetch_ahead(const CodecMemory& memory, const Messages& messages, int number) {
  // Of eight neighbouring blocks, each fetches the share of eight later ones in every eighth message.
  constexpr int distance = 256;
  constexpr int blocks = 8;
  const int index = (number % blocks) + (blocks * (static_cast<int>(threadIdx.x) - 32));
  if (index < 0 || index >= messages.count) return;
  const std::int64_t first =
      std::int64_t{4} * messages.groups_per_tile * (number - (number % blocks) + distance);
  const std::int64_t words =
      min(std::int64_t{4} * blocks * messages.groups_per_tile, memory.message_words - first);
  if (words > 0)
    gradwire::gpu::prefetch(messages.words + (index * memory.message_words) + first,
                            static_cast<int>(4 * words));
}

/// Launched with one block even if there are no tiles, so that headers are always checked.
__global__ void __launch_bounds__(decode_threads)
    decode_kernel(const __grid_constant__ CodecMemory memory, const __grid_constant__ Batch batch,
                  Messages messages) {
  __shared__ Group<float> sum_groups[tile_elements / 4];
  float* sums = sum_groups[0].values;
  const int number = batch.first_tile + static_cast<int>(blockIdx.x);
  const Segment segment = batch.tiles > 0 ? memory.segments[memory.segment_of_tile[number]] : Segment{};
  const int tile = number - segment.tiles_before;
#pragma unroll
  for (int index = 0; index < tile_elements / 4; index += decode_threads)
    sum_groups[index + threadIdx.x] = {};
  gradwire::gpu::wait_for_previous_kernel();
  gradwire::gpu::let_next_kernel_start();
  prefetch_ahead(memory, messages, number);
  messages.scale *= read(memory.loss_scale).value;
  const HeaderFindings findings = check_headers(memory, messages);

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
    const bool reports = !messages.headers.checked_by_caller && number == 0 && threadIdx.x == 0;
    if ((refused || not_finite) && reports) report_headers(memory, messages);
    withhold(sums, sound && memory.dropped != nullptr ? memory.dropped + segment.residual + start : nullptr,
             memory.dropped_weight * read(memory.loss_scale).inverse, elements);
  }
  if (batch.tiles == 0) return;
  with_gradient_type(batch.dtype_of(segment), [&](auto type) {
    using T = decltype(type);
    T* result = batch.elements_of<T>(segment) + start;
    if (elements == tile_elements && holds_groups(result)) {
      store_sums<T, true>(sums, result, elements);
    } else {
      store_sums<T, false>(sums, result, elements);
    }
  });
}

}  // namespace gradwire::native::gpu
