#include "cli/bench/cpu/floors.hpp"

#include <cstring>
#include <initializer_list>

#include "core/floats.hpp"

#ifdef __x86_64__
#include "core/avx2.hpp"
#endif

namespace gradwire::cli::bench {
namespace {

#ifdef __x86_64__
/// Returns how many elements it has added. Walking two halves at once keeps more loads in flight than
/// prefetching does.
template <class T>
GRADWIRE_AVX2 std::int64_t add_wide(float* sums, const T* values, std::int64_t size) {
  const std::int64_t half = size / 32 * 16;
  for (std::int64_t done = 0; done < half; done += 16) {
    for (const std::int64_t at : {done, done + 8, half + done, half + done + 8}) {
      _mm256_storeu_ps(sums + at, _mm256_add_ps(avx2::load8(sums + at), avx2::load8(values + at)));
    }
  }
  return 2 * half;
}

/// Past the caches, stores that do not first read their line are the fastest. Returns how many bytes it has
/// set.
std::size_t fill_wide(View target) {
  constexpr std::size_t cached_bytes = std::size_t{8} << 20;
  auto* vectors = static_cast<__m128i*>(target.data);
  const std::size_t streamed = target.bytes() > cached_bytes ? target.bytes() / sizeof(__m128i) : 0;
  for (std::size_t index = 0; index < streamed; ++index) _mm_stream_si128(vectors + index, _mm_set1_epi8(-1));
  _mm_sfence();
  return streamed * sizeof(__m128i);
}
#else
template <class T>
std::int64_t add_wide(float* /*sums*/, const T* /*values*/, std::int64_t /*size*/) {
  return 0;
}

std::size_t fill_wide(View /*target*/) { return 0; }
#endif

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
  const std::size_t done = fill_wide(target);
  std::memset(static_cast<std::byte*>(target.data) + done, 0xFF, target.bytes() - done);
}

}  // namespace gradwire::cli::bench
