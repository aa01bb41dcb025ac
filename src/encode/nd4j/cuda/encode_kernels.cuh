#pragma once

// mark_kernel is the one pass over the data, and its blocks wait for nothing. scan_kernel turns their counts
// into offsets and a header. list_kernel reads only the marks, a sixteenth of the size of float32 data.

#include "encode/nd4j/cuda/tile.cuh"

namespace gradwire::nd4j::gpu {

inline constexpr int chunk_tiles = chunk_elements / tile_elements;
inline constexpr int scan_threads = 1024;
static_assert(chunk_tiles == 4 && chunk_words == 4 * tile_threads,
              "a chunk's counts and marks load as Groups");

struct Scratch {
  Word* marks;               ///< Whole chunks of them.
  Word* tile_hits;           ///< For whole chunks.
  Word* chunk_offsets;       ///< Hits before each chunk.
  unsigned long long* peak;  ///< The bits of a double, which order as its size does.

  [[nodiscard]] __device__ float threshold(const Encoding& job) const {
    if (!job.is_relative()) return job.threshold;
    return relative_threshold(__longlong_as_double(static_cast<long long>(*peak)), job.share);
  }
};

template <class T, class G>
__device__ Share<T> load_sums(const Encoding& job, Tile tile) {
  const auto* values = static_cast<const T*>(job.values);
  const auto* gradient = static_cast<const G*>(job.gradient);
  Share<T> sums;
  if (gradient == nullptr) {
    sums.load(values, tile);
    return sums;
  }
  Share<G> addends;
  if (Share<T>::is_whole(values, tile) && Share<G>::is_whole(gradient, tile)) {
    // With no branch between them, all loads are in flight together.
    sums.load_whole(values, tile);
    addends.load_whole(gradient, tile);
  } else {
    sums.load(values, tile);
    addends.load(gradient, tile);
  }
#pragma unroll
  for (int index = 0; index < word_elements; ++index) sums[index] = plus(sums[index], wide(addends[index]));
  return sums;
}

template <class T, class G>
__global__ void __launch_bounds__(tile_threads) peak_kernel(const Encoding job, const Scratch scratch) {
  Wide<T> peak = 0;
  const int tiles = chunks_of(job.elements) * chunk_tiles;
  for (auto number = static_cast<int>(blockIdx.x); number < tiles; number += static_cast<int>(gridDim.x)) {
    Share<T> sums = load_sums<T, G>(job, Tile(number, job.elements));
#pragma unroll
    for (int index = 0; index < word_elements; ++index) peak = raised(peak, wide(sums[index]));
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    peak = raised(peak, __shfl_xor_sync(whole_warp, peak, distance));
  }
  if (lane_index() == 0) atomicMax(scratch.peak, static_cast<unsigned long long>(__double_as_longlong(peak)));
}

/// A block for each tile of whole chunks.
template <class T, class G>
__global__ void __launch_bounds__(tile_threads) mark_kernel(const Encoding job, const Scratch scratch) {
  __shared__ Word warp_hits[tile_warps];
  const Tile tile(static_cast<int>(blockIdx.x), job.elements);
  const Rule<T> rule = job.rule<T>(scratch.threshold(job));
  Share<T> sums = load_sums<T, G>(job, tile);
  Word flags = 0;
#pragma unroll
  for (int index = 0; index < word_elements; ++index) flags |= rule.mark(sums[index]) << index;

  if (job.message != nullptr) {
    sums.store(static_cast<T*>(job.values), tile, job.gradient != nullptr ? ~0U : hits_of(flags));
    const Word word = trade_flags(flags);
    if (job.writes_list()) {
      scratch.marks[tile.word()] = word;
    } else if (tile.word() < bitmap_words(job.elements)) {
      job.message[header_words + tile.word()] = word;
    }
  }

  const Word hits = warp_sum(__popc(hits_of(flags)));
  if (lane_index() == 0) warp_hits[warp_index()] = hits;
  __syncthreads();
  if (threadIdx.x != 0) return;
  Word total = 0;
  for (const Word part : warp_hits) total += part;
  scratch.tile_hits[blockIdx.x] = total;
}

/// It runs as one block. Each warp takes a range of chunks.
__global__ void __launch_bounds__(scan_threads)
    scan_kernel(const Encoding job, const Scratch scratch, Report* report) {
  __shared__ Word warp_hits[scan_threads / 32];
  const int chunks = chunks_of(job.elements);
  const int rounds = (chunks + scan_threads - 1) / scan_threads;
  const auto chunk_in = [&](int round) { return (((warp_index() * rounds) + round) * 32) + lane_index(); };
  const auto hits_in = [&](int chunk) {
    Group<Word> tiles{};
    if (chunk < chunks) tiles = native::gpu::load_whole_group(scratch.tile_hits, chunk * chunk_tiles);
    return tiles.values[0] + tiles.values[1] + tiles.values[2] + tiles.values[3];
  };
  Word hits = 0;
#pragma unroll 8
  for (int round = 0; round < rounds; ++round) hits += hits_in(chunk_in(round));
  hits = warp_sum(hits);
  if (lane_index() == 0) warp_hits[warp_index()] = hits;
  __syncthreads();

  const Word found = warp_sum(warp_hits[lane_index()]);
  if (threadIdx.x == 0) job.finish(found, scratch.threshold(job), *report);
  if (!job.writes_list()) return;
  Word before = warp_sum(lane_index() < warp_index() ? warp_hits[lane_index()] : 0);
  for (int round = 0; round < rounds; ++round) {
    const int chunk = chunk_in(round);
    const Word own = hits_in(chunk);
    const Word inclusive = warp_scan(own);
    if (chunk < chunks) scratch.chunk_offsets[chunk] = before + inclusive - own;
    before += __shfl_sync(whole_warp, inclusive, 31);
  }
}

/// A block for each chunk. Hits are lined up in shared memory, so that their entries leave coalesced.
template <class T>
__global__ void __launch_bounds__(tile_threads) list_kernel(const Encoding job, const Scratch scratch) {
  __shared__ Word warp_hits[tile_warps];
  __shared__ std::uint16_t lined_up[chunk_elements];  // A position, above its high and low flags.
  const auto thread = static_cast<int>(threadIdx.x);
  const Word first = blockIdx.x * chunk_elements;
  const Group<Word> marks =
      native::gpu::load_whole_group(scratch.marks + (first / word_elements), 4 * thread);
  const Word offset = scratch.chunk_offsets[blockIdx.x];
  const float threshold = scratch.threshold(job);

  Word own = 0;
  for (const Word word : marks.values) own += __popc(hits_of(word));
  const Word inclusive = warp_scan(own);
  if (lane_index() == 31) warp_hits[warp_index()] = inclusive;
  __syncthreads();
  const Word of_warp = lane_index() < tile_warps ? warp_hits[lane_index()] : 0;
  const Word total = warp_sum(of_warp);
  Word rank = warp_sum(lane_index() < warp_index() ? of_warp : 0) + inclusive - own;

#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const Word early = marks.values[2 * pair];
    const Word late = marks.values[(2 * pair) + 1];
    const Word lows = lows_of(early) | (lows_of(late) << word_elements);
    const Word highs = highs_of(early) | (highs_of(late) << word_elements);
    for (Word hits = lows | highs; hits != 0; hits &= hits - 1) {
      const int bit = __ffs(static_cast<int>(hits)) - 1;
      const Word position = (thread * 64) + (pair * 32) + bit;
      lined_up[rank++] =
          static_cast<std::uint16_t>((position << 2) | (((highs >> bit) & 1U) << 1) | ((lows >> bit) & 1U));
    }
  }
  __syncthreads();

  for (Word at = thread; at < total; at += tile_threads) {
    const Word hit = lined_up[at];
    const Word index = first + (hit >> 2);
    const bool sent = offset + at < job.limit;
    const bool negative =
        settle(static_cast<T*>(job.values) + index, (hit & 1U) != 0, (hit & 2U) != 0, sent, threshold);
    if (sent) job.message[header_words + offset + at] = list_entry(index, negative);
  }
}

}  // namespace gradwire::nd4j::gpu
