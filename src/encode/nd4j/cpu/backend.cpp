#include "encode/nd4j/backend.hpp"

#include <array>
#include <numeric>
#include <vector>

#include "core/fail.hpp"
#include "encode/cpu/workers.hpp"
#include "encode/nd4j/cpu/plain_kernels.hpp"

#ifdef __x86_64__
#include "encode/nd4j/cpu/avx2_kernels.hpp"
#endif

namespace gradwire::nd4j {

#ifndef __x86_64__
namespace avx2 = plain;  // Never chosen there.
#endif

namespace {

/// Fewer do not repay waking a thread.
constexpr int chunks_per_worker = 4;

template <class T>
T* advanced(T* pointer, std::int64_t count) {
  return pointer != nullptr ? pointer + count : nullptr;
}

/// A chunk's elements. Those before `split` go to the AVX2 kernels.
struct Chunk {
  int number;
  std::int64_t first;
  int elements;
  int split;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(std::int64_t largest, Report& report, Simd simd, int threads)
      : report_(report),
        vectors_(simd == Simd::avx2),
        threads_(threads),
        marks_(bitmap_words(largest)),
        offsets_(chunks_of(largest) + 1),
        peaks_(chunks_of(largest)) {}

  void encode(const Encoding& job, Stream /*stream*/) override {
    job.with_types([&]<class T, class G>(T, G) {
      auto* values = static_cast<T*>(job.values);
      const auto* gradient = static_cast<const G*>(job.gradient);
      const float threshold = job.is_relative()
                                  ? relative_threshold(peak(values, gradient, job.elements), job.share)
                                  : job.threshold;
      const Word found = mark(job, values, gradient, job.rule<T>(threshold));
      if (job.writes_list()) write_list(job, values, threshold);
      job.finish(found, threshold, report_);
    });
  }

  void decode(const Decoding& job, Stream /*stream*/) override {
    with_value_type(job.target_type, [&]<class T>(T) {
      auto* target = static_cast<T*>(job.target);
      std::array<ScaledBitmap<T>, Decoding::most> waiting{};
      std::size_t count = 0;
      for (int index = 0; index < job.count; ++index) {
        Header header;
        Fault fault = job.open(index, header);
        if (fault == Fault::none && header.is_bitmap()) {
          waiting[count++] = {job.messages[index] + header_words, job.step<T>(header)};
        } else if (fault == Fault::none) {
          add_bitmaps<T>(target, job.elements, {waiting.data(), count});
          count = 0;
          fault = add_list(target, header, job.messages[index] + header_words, job.step<T>(header));
        }
        if (fault != Fault::none) report_.fault = Report::pack(fault, job.first_number + index);
      }
      add_bitmaps<T>(target, job.elements, {waiting.data(), count});
    });
  }

 private:
  template <class Body>
  void for_each_chunk(std::int64_t elements, Body body) const {
    const int chunks = chunks_of(elements);
    for_each_item(worker_count(threads_, chunks, chunks_per_worker), chunks, [&](int number, int /*worker*/) {
      const std::int64_t first = std::int64_t{number} * chunk_elements;
      const auto size = static_cast<int>(std::min<std::int64_t>(chunk_elements, elements - first));
      body(Chunk{number, first, size, vectors_ ? size - (size % word_elements) : 0});
    });
  }

  template <class T, class G>
  double peak(const T* values, const G* gradient, std::int64_t elements) {
    for_each_chunk(elements, [&](Chunk chunk) {
      const std::int64_t rest = chunk.first + chunk.split;
      peaks_[chunk.number] = std::max(
          chunk.split > 0 ? avx2::peak(values + chunk.first, advanced(gradient, chunk.first), chunk.split)
                          : 0,
          plain::peak(values + rest, advanced(gradient, rest), chunk.elements - chunk.split));
    });
    return *std::max_element(peaks_.begin(), peaks_.begin() + chunks_of(elements));
  }

  /// Returns the number of hits, and leaves the number before each chunk in offsets_.
  template <class T, class G>
  Word mark(const Encoding& job, T* values, const G* gradient, Rule<T> rule) {
    Word* words = job.writes_list() ? marks_.data() : advanced(job.message, header_words);
    if (words != nullptr) words[bitmap_words(job.elements) - 1] = 0;
    for_each_chunk(job.elements, [&](Chunk chunk) {
      const auto run = [&](auto kernel, std::int64_t first, int count) -> Word {
        if (count == 0) return 0;
        return kernel(values + first, advanced(gradient, first), count, rule,
                      advanced(words, first / word_elements));
      };
      offsets_[chunk.number + 1] =
          run(avx2::mark<T, G>, chunk.first, chunk.split) +
          run(plain::mark<T, G>, chunk.first + chunk.split, chunk.elements - chunk.split);
    });
    const auto end = offsets_.begin() + chunks_of(job.elements) + 1;
    std::partial_sum(offsets_.begin(), end, offsets_.begin());
    return end[-1];
  }

  template <class T>
  void write_list(const Encoding& job, T* values, float threshold) const {
    for_each_chunk(job.elements, [&, entries = job.message + header_words, limit = job.limit](Chunk chunk) {
      Word rank = offsets_[chunk.number];
      const Word end = offsets_[chunk.number + 1];
      // Four words at a time, since the loop over hits ends with a mispredicted branch.
      for (std::int64_t first = chunk.first; rank < end; first += 4 * word_elements) {
        const std::int64_t word = first / word_elements;
        std::uint64_t lows = 0;
        std::uint64_t highs = 0;
        for (int part = 0; part < 4 && word + part < bitmap_words(job.elements); ++part) {
          lows |= std::uint64_t{lows_of(marks_[word + part])} << (part * word_elements);
          highs |= std::uint64_t{highs_of(marks_[word + part])} << (part * word_elements);
        }
        for (std::uint64_t hits = lows | highs; hits != 0; hits &= hits - 1, ++rank) {
          const int bit = std::countr_zero(hits);
          const bool negative = settle(values + first + bit, ((lows >> bit) & 1U) != 0,
                                       ((highs >> bit) & 1U) != 0, rank < limit, threshold);
          if (rank < limit) entries[rank] = list_entry(static_cast<Word>(first + bit), negative);
        }
      }
    });
  }

  template <class T>
  void add_bitmaps(T* target, std::int64_t elements, std::span<const ScaledBitmap<T>> bitmaps) const {
    if (bitmaps.empty()) return;
    for_each_chunk(elements, [&](Chunk chunk) {
      if (chunk.split > 0) avx2::add_bitmaps(target, chunk.first, chunk.first + chunk.split, bitmaps);
      plain::add_bitmaps(target, chunk.first + chunk.split, chunk.first + chunk.elements, bitmaps);
    });
  }

  template <class T>
  Fault add_list(T* target, Header header, const Word* entries, Wide<T> step) const {
    std::atomic<Fault> fault{Fault::none};
    const Wide<T> addends[] = {step, -step};
    for_each_chunk(header.count, [&](Chunk chunk) {
      for (const Word entry : std::span(entries + chunk.first, chunk.elements)) {
        const Word index = index_of(entry);
        if (index < header.elements) {
          target[index] = plus(target[index], addends[is_negative(entry) ? 1 : 0]);
        } else {
          fault = Fault::index;
        }
      }
    });
    return fault;
  }

  Report& report_;
  bool vectors_;
  int threads_;
  std::vector<Word> marks_;
  std::vector<Word> offsets_;
  std::vector<double> peaks_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(std::int64_t largest, Report& report, Simd simd, int threads) {
  if (simd > best_simd()) fail(ErrorCode::unavailable, "this CPU lacks ", name_of(simd));
  return std::make_unique<CpuBackend>(largest, report, simd, threads);
}

}  // namespace gradwire::nd4j
