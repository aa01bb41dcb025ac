#pragma once

// The loops of plain_kernels.hpp in AVX2, for whole words of 16 elements.

#include <cstring>

#include "core/avx2.hpp"
#include "encode/nd4j/cpu/plain_kernels.hpp"

namespace gradwire::nd4j::avx2 {

using gradwire::avx2::load_half_vector;

template <class T>
inline constexpr int lanes = 32 / sizeof(Wide<T>);

template <class T>
GRADWIRE_AVX2 __m256 load(const T* from) {
  return gradwire::avx2::load8(from);
}
GRADWIRE_AVX2 inline __m256d load(const double* from) { return _mm256_loadu_pd(from); }

GRADWIRE_AVX2 inline __m256 spread(float value) { return _mm256_set1_ps(value); }
GRADWIRE_AVX2 inline __m256d spread(double value) { return _mm256_set1_pd(value); }

/// A lane of a mask is true if its sign bit is set.
GRADWIRE_AVX2 inline __m256 choose(__m256 mask, __m256 yes, __m256 no) {
  return _mm256_blendv_ps(no, yes, mask);
}
GRADWIRE_AVX2 inline __m256d choose(__m256d mask, __m256d yes, __m256d no) {
  return _mm256_blendv_pd(no, yes, mask);
}

GRADWIRE_AVX2 inline Word bits_of_mask(__m256 mask) { return _mm256_movemask_ps(mask); }
GRADWIRE_AVX2 inline Word bits_of_mask(__m256d mask) { return _mm256_movemask_pd(mask); }

template <class T>
GRADWIRE_AVX2 auto mask_of_bits(Word bits) {
  const __m256i all = _mm256_set1_epi32(static_cast<int>(bits));
  if constexpr (std::is_same_v<T, double>) {
    return _mm256_castsi256_pd(_mm256_sllv_epi64(all, _mm256_setr_epi64x(63, 62, 61, 60)));
  } else {
    return _mm256_castsi256_ps(_mm256_sllv_epi32(all, _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24)));
  }
}

/// The compiler's vector operators give masks as integers, and take bitwise operations only on those.
template <class Vector, class Integers>
GRADWIRE_AVX2 Vector as(Integers integers) {
  return reinterpret_cast<Vector>(integers);
}

template <class Vector>
GRADWIRE_AVX2 auto integers_of(Vector vector) {
  return reinterpret_cast<decltype(vector < Vector{})>(vector);
}

/// The nearest values that type T holds.
template <class T, class Vector>
GRADWIRE_AVX2 Vector nearest(Vector values) {
  if constexpr (std::is_same_v<T, Float16>) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    // A NaN from a sum of these types has zeros in its low half, so the carry cannot turn it into a number.
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i carried = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
    return _mm256_castsi256_ps(_mm256_and_si256(carried, _mm256_set1_epi32(~0xFFFF)));
  } else {
    return values;
  }
}

GRADWIRE_AVX2 inline __m128i high_halves(__m256 values) {
  const __m256i halves = _mm256_srai_epi32(_mm256_castps_si256(values), 16);
  return _mm_packs_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

/// Stores values that type T holds. Lanes outside `changed` hold what was loaded, and keep its very bits.
template <class T, class Vector>
GRADWIRE_AVX2 void store(T* to, Vector values, Vector changed) {
  if constexpr (std::is_floating_point_v<T>) {
    std::memcpy(to, &values, sizeof values);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), high_halves(values));
  } else {
    // Converting there and back would quieten a signalling NaN.
    const __m128i merged =
        _mm_blendv_epi8(load_half_vector(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT),
                        _mm_srai_epi16(high_halves(changed), 15));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), merged);
  }
}

template <class T, class G>
GRADWIRE_AVX2 auto sums_at(const T* values, const G* gradient, int index) {
  return gradient != nullptr ? nearest<T>(load(values + index) + load(gradient + index))
                             : load(values + index);
}

template <class T, class G>
GRADWIRE_AVX2 Wide<T> peak(const T* values, const G* gradient, int elements) {
  auto largest = spread(Wide<T>{0});
  using Vector = decltype(largest);
  const auto sign = integers_of(spread(-Wide<T>{0}));
  const Vector infinity = spread(static_cast<Wide<T>>(INFINITY));
  for (int index = 0; index < elements; index += lanes<T>) {
    const auto size = as<Vector>(integers_of(sums_at(values, gradient, index)) & ~sign);
    const auto finite = as<Vector>(integers_of(size) & (size < infinity));
    largest = finite > largest ? finite : largest;
  }
  Wide<T> result = 0;
  for (int lane = 0; lane < lanes<T>; ++lane) result = raised<Wide<T>>(result, largest[lane]);
  return result;
}

/// Rule::mark for a vector.
template <class T, class G>
GRADWIRE_AVX2 Word mark(T* values, const G* gradient, int elements, Rule<T> rule, Word* words) {
  const auto threshold = spread(rule.threshold);
  using Vector = std::remove_const_t<decltype(threshold)>;
  const Vector half_step = spread(-rule.half);
  const Vector high_bound = spread(std::isnan(rule.half) ? -rule.threshold : -rule.half);
  const auto sign = integers_of(spread(-Wide<T>{0}));
  Word hits = 0;
  for (int first = 0; first < elements; first += word_elements) {
    Word word = 0;
#pragma GCC unroll 4
    for (int lane = 0; lane < word_elements; lane += lanes<T>) {
      const Vector before = sums_at(values, gradient, first + lane);
      auto low = as<Vector>(integers_of(before) & ~sign) >= threshold;
      auto high = before <= high_bound;
      auto moved = low | high;
      const Vector step = choose(
          as<Vector>(low), as<Vector>((integers_of(before) & sign) | integers_of(threshold)), half_step);
      const Vector after = nearest<T>(before - step);
      if (rule.limited) {
        const auto put_off = low & (nearest<T>(after + step) != before);
        low &= ~put_off;
        high |= put_off;
        moved = low;
      }
      word |= (bits_of_mask(as<Vector>(low)) | (bits_of_mask(as<Vector>(high)) << word_elements)) << lane;
      if (words == nullptr) continue;
      store(values + first + lane, choose(as<Vector>(moved), after, before),
            as<Vector>(gradient != nullptr ? sign : moved));
    }
    if (words != nullptr) words[first / word_elements] = word;
    hits += __builtin_popcount(hits_of(word));
  }
  return hits;
}

template <class T>
GRADWIRE_AVX2 void add_bitmaps(T* target, std::int64_t first, std::int64_t end,
                               std::span<const ScaledBitmap<T>> bitmaps) {
  using Vector = decltype(load(target));
  constexpr int vectors = word_elements / lanes<T>;
  for (; first < end; first += word_elements) {
    Vector sums[vectors];
    for (int part = 0; part < vectors; ++part) sums[part] = load(target + first + (part * lanes<T>));
    Word touched = 0;
    for (const auto& [words, step] : bitmaps) {
      const Word word = words[first / word_elements];
      touched |= word;
      const Vector up = spread(step);
      const Vector half_down = -up * spread(Wide<T>{0.5});
#pragma GCC unroll 4
      for (int part = 0; part < vectors; ++part) {
        const Vector low = mask_of_bits<T>(word >> (part * lanes<T>));
        const Vector high = mask_of_bits<T>(highs_of(word) >> (part * lanes<T>));
        const Vector addend = choose(low, choose(high, -up, up), half_down);
        sums[part] = choose(as<Vector>(integers_of(low) | integers_of(high)), nearest<T>(sums[part] + addend),
                            sums[part]);
      }
    }
    for (int part = 0; part < vectors; ++part) {
      store(target + first + (part * lanes<T>), sums[part],
            mask_of_bits<T>(hits_of(touched) >> (part * lanes<T>)));
    }
  }
}

}  // namespace gradwire::nd4j::avx2
