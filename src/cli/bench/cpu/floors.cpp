#include "cli/bench/cpu/floors.hpp"

#include <immintrin.h>

#include <cstring>
#include <initializer_list>

#include "core/floats.hpp"

#define GRADWIRE_WIDE __attribute__((target("avx2,f16c")))

namespace gradwire::cli::bench {
namespace {

GRADWIRE_WIDE __m256 load(const float* from) { return _mm256_loadu_ps(from); }

GRADWIRE_WIDE __m256 load(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

GRADWIRE_WIDE __m256 load(const BFloat16* from) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/// Returns how many elements it has added. Walking two halves at once keeps more loads in flight than
/// prefetching does.
template <class T>
GRADWIRE_WIDE std::int64_t add_wide(float* sums, const T* values, std::int64_t size) {
  const std::int64_t half = size / 32 * 16;
  for (std::int64_t done = 0; done < half; done += 16) {
    for (const std::int64_t at : {done, done + 8, half + done, half + done + 8}) {
      _mm256_storeu_ps(sums + at, _mm256_add_ps(load(sums + at), load(values + at)));
    }
  }
  return 2 * half;
}

}  // namespace

void add_on_cpu(View sums, ConstView values) {
  with_gradient_type(values.dtype, [&]<class T>(T) {
    auto* to = sums.as<float>();
    const T* from = values.as<T>();
    std::int64_t index = best_simd() == Simd::avx2 ? add_wide(to, from, sums.size) : 0;
    for (; index < sums.size; ++index) to[index] += widen(from[index]);
  });
}

void fill_on_cpu(View target) {
  // Past the caches, stores that do not first read their line are the fastest.
  constexpr std::size_t cached_bytes = std::size_t{8} << 20;
  auto* vectors = static_cast<__m128i*>(target.data);
  const std::size_t streamed = target.bytes() > cached_bytes ? target.bytes() / sizeof(__m128i) : 0;
  for (std::size_t index = 0; index < streamed; ++index) _mm_stream_si128(vectors + index, _mm_set1_epi8(-1));
  _mm_sfence();
  std::memset(vectors + streamed, 0xFF, target.bytes() - (streamed * sizeof(__m128i)));
}

}  // namespace gradwire::cli::bench
