#pragma once

// Only the device sees the formats, so there is a launch for each message, and launches keep them in order.
// A list's kernel scatters it. The first of a run of bitmaps adds the whole run in one pass over the target,
// and the others of the run find nothing to do.

#include "encode/nd4j/cuda/tile.cuh"

namespace gradwire::nd4j::gpu {

inline constexpr int decode_blocks_per_multiprocessor = 4;

__device__ inline void record(Report* report, Fault fault, int message) {
  *static_cast<volatile Word*>(&report->fault) = Report::pack(fault, message);
}

/// Plain loads and stores: indices are distinct, and a float32 atomic would flush subnormal numbers to zero.
template <class T>
__device__ void add_list(const Decoding& job, int message, Word count, Wide<T> step, Report* report) {
  constexpr int in_flight = 4;
  auto* target = static_cast<T*>(job.target);
  const Word* list = job.messages[message] + header_words;
  const auto elements = static_cast<Word>(job.elements);
  bool out_of_range = false;
  for (Word first = (blockIdx.x * tile_threads * in_flight) + threadIdx.x; first < count;
       first += gridDim.x * tile_threads * in_flight) {
    Word entries[in_flight];
    T values[in_flight];
#pragma unroll
    for (int turn = 0; turn < in_flight; ++turn) {
      const Word at = first + (turn * tile_threads);
      entries[turn] = at < count ? list[at] : 0;
    }
#pragma unroll
    for (int turn = 0; turn < in_flight; ++turn) {
      values[turn] = index_of(entries[turn]) < elements ? target[index_of(entries[turn])] : T{};
    }
#pragma unroll
    for (int turn = 0; turn < in_flight; ++turn) {
      const Word index = index_of(entries[turn]);
      if (index < elements) target[index] = plus(values[turn], is_negative(entries[turn]) ? -step : step);
      out_of_range |= index >= elements && first + (turn * tile_threads) < count;
    }
  }
  if (out_of_range) record(report, Fault::index, job.first_number + message);
}

/// One predicated addition an element, chosen by 16 bits from `First` on.
template <int First, class T>
__device__ void add_where(Share<T>& sums, Word chosen, Wide<T> addend) {
#pragma unroll
  for (int index = 0; index < word_elements; ++index) {
    if ((chosen & (1U << (First + index))) != 0) sums[index] = plus(sums[index], addend);
  }
}

/// `run` has a bit for each message to add, and lane i holds the step of message i.
template <class T>
__device__ void add_bitmaps(const Decoding& job, Word run, Wide<T> lane_step, Tile tile) {
  auto* target = static_cast<T*>(job.target);
  const Word at =
      static_cast<Word>(header_words) + min(tile.word(), static_cast<Word>(job.elements) / word_elements);
  Word words[Decoding::most];
#pragma unroll
  for (int message = 0; message < Decoding::most; ++message) {
    words[message] = (run & (1U << message)) != 0 ? job.messages[message][at] : 0;
  }
  Share<T> sums;
  sums.load(target, tile);
#pragma unroll
  for (Word& word : words) word = trade_flags(word);
#pragma unroll
  for (int message = 0; message < Decoding::most; ++message) {
    if ((run & (1U << message)) == 0) continue;
    const Wide<T> step = __shfl_sync(whole_warp, lane_step, message);
    const Word flags = words[message];
    const Word highs = highs_of(flags);
    // Behind a byte permutation the compiler moves 7 bits to predicates at once, where it would test each.
    const Word ups_and_downs = __byte_perm(flags & ~highs, flags & highs, 0x5410);
    const Word half_downs = __byte_perm(~flags & highs, 0, 0x1032);
    add_where<0>(sums, ups_and_downs, step);
    add_where<word_elements>(sums, ups_and_downs, -step);
    add_where<word_elements>(sums, half_downs, -step / 2);
  }
  sums.store(target, tile, ~0U);
}

/// Any number of blocks.
template <class T>
__global__ void __launch_bounds__(tile_threads, decode_blocks_per_multiprocessor)
    decode_kernel(const __grid_constant__ Decoding job, int message, Report* report) {
  Header header;
  const bool present = lane_index() < job.count;
  const Fault fault = present ? job.open(lane_index(), header) : Fault::none;
  if (fault != Fault::none && message == 0 && blockIdx.x == 0 && warp_index() == 0) {
    record(report, fault, job.first_number + lane_index());
  }
  const bool valid = present && fault == Fault::none;
  const Word lists = __ballot_sync(whole_warp, valid && !header.is_bitmap());
  const Word bitmaps = __ballot_sync(whole_warp, valid && header.is_bitmap());
  const Wide<T> step = job.step<T>(header);

  if (((lists >> message) & 1U) != 0) {
    const Word count = __shfl_sync(whole_warp, header.count, message);
    add_list<T>(job, message, count, __shfl_sync(whole_warp, step, message), report);
    return;
  }
  if (message > 0 && ((lists >> (message - 1)) & 1U) == 0) return;
  const Word from_here = ~0U << message;
  const Word later_lists = lists & from_here;
  const Word run = bitmaps & from_here & ((later_lists & (0U - later_lists)) - 1);
  if (run == 0) return;
  for (auto number = static_cast<int>(blockIdx.x); std::int64_t{number} * tile_elements < job.elements;
       number += static_cast<int>(gridDim.x)) {
    add_bitmaps<T>(job, run, step, Tile(number, job.elements));
  }
}

}  // namespace gradwire::nd4j::gpu
