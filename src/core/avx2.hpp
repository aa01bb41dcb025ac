#pragma once

// What the AVX2 kernels share. Only functions marked GRADWIRE_AVX2 use the instructions, so no inline
// function that the rest of the library also uses is compiled for them.

#include <immintrin.h>

#include <array>
#include <cstdint>
#include <span>

#include "core/floats.hpp"

#define GRADWIRE_AVX2 __attribute__((target("avx2,fma,f16c,bmi,bmi2,popcnt")))

namespace gradwire::avx2 {

GRADWIRE_AVX2 inline __m256i load_vector(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

GRADWIRE_AVX2 inline __m128i load_half_vector(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

GRADWIRE_AVX2 inline __m256 load8(const float* from) { return _mm256_loadu_ps(from); }

GRADWIRE_AVX2 inline __m256 load8(const Float16* from) { return _mm256_cvtph_ps(load_half_vector(from)); }

GRADWIRE_AVX2 inline __m256 load8(const BFloat16* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_half_vector(from)), 16));
}

/// Raises each lane of `largest` to the magnitude bits of `values`.
GRADWIRE_AVX2 inline __m256i raise(__m256i largest, __m256 values) {
  return _mm256_max_epi32(largest,
                          _mm256_and_si256(_mm256_castps_si256(values), _mm256_set1_epi32(0x7FFFFFFF)));
}

GRADWIRE_AVX2 inline std::uint32_t largest_lane(__m256i lanes) {
  __m128i half = _mm_max_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xB1)));
}

/// For each byte, the numbers of its set bits.
alignas(16) inline constexpr auto set_bits_of_byte = [] {
  std::array<std::array<std::uint16_t, 8>, 256> table{};
  for (int byte = 0; byte < 256; ++byte) {
    int found = 0;
    for (std::uint16_t bit = 0; bit < 8; ++bit) {
      if (((byte >> bit) & 1) != 0) table[byte][found++] = bit;
    }
  }
  return table;
}();

/// Appends `base` plus the number of each set bit, and returns the new end. It may write 8 numbers past that.
GRADWIRE_AVX2 inline std::uint16_t* list_set_bits(std::span<const std::uint8_t> bytes, int base,
                                                  std::uint16_t* out) {
  __m128i first = _mm_set1_epi16(static_cast<std::int16_t>(base));
#pragma GCC unroll 8
  for (const std::uint64_t byte : bytes) {
    const __m128i numbers = load_half_vector(set_bits_of_byte[byte].data());
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm_add_epi16(numbers, first));
    // The row's offset has as many set bits as the byte, and using it saves a copy of the byte.
    out += __builtin_popcountll(byte * sizeof set_bits_of_byte[0]);
    first = _mm_add_epi16(first, _mm_set1_epi16(8));
  }
  return out;
}

}  // namespace gradwire::avx2
