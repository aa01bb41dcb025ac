#ifdef __x86_64__

#include <algorithm>

#include "core/avx2.hpp"
#include "encode/cpu/tile_kernels.hpp"

namespace gradwire::native {
namespace {

using Positions = std::array<std::uint16_t, tile_elements + 8>;

/// The 32 bits from bit `start` on.
GRADWIRE_AVX2 Word window(const Word* words, unsigned start) {
  std::uint64_t pair = 0;
  std::memcpy(&pair, words + (start / 32), sizeof pair);
  return static_cast<Word>(pair >> (start % 32));
}

/// Works out the elements and signs of eight levels of 1 at a time, while their fields fit one window.
/// Returns how many it has added.
GRADWIRE_AVX2 int accumulate_ones(const Word* words, const List list, const Positions& set_bits, float weight,
                                  float* sums) {
  if (list.field_bits > 8) return 0;
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  const __m256i shifts =
      _mm256_mullo_epi32(_mm256_and_si256(lanes, _mm256_set1_epi32(3)), _mm256_set1_epi32(list.field_bits));
  const __m256i low_mask = _mm256_set1_epi32((1 << list.low_bits) - 1);
  const __m256i column = _mm256_set1_epi32(0x7C);
  const __m256i rank_stride = _mm256_set1_epi32(list.low_bits == 0 ? 0 : 8);
  const __m256i weight_bits = _mm256_set1_epi32(static_cast<int>(bits_of(weight)));
  __m256i ranks = list.low_bits == 0 ? _mm256_setzero_si256() : lanes;
  alignas(32) std::array<int, tile_elements> elements;
  alignas(32) std::array<float, tile_elements> values;
  const int count = list.count - (list.count % 8);
  for (int rank = 0; rank < count; rank += 8, ranks = _mm256_add_epi32(ranks, rank_stride)) {
    const int start = list.fields_start + (rank * list.field_bits);
    const __m256i fields = _mm256_srlv_epi32(
        _mm256_setr_m128i(_mm_set1_epi32(static_cast<int>(window(words, start))),
                          _mm_set1_epi32(static_cast<int>(window(words, start + (4 * list.field_bits))))),
        shifts);
    const __m256i high =
        _mm256_sub_epi32(_mm256_cvtepu16_epi32(avx2::load_half_vector(&set_bits[rank])), ranks);
    const __m256i position =
        _mm256_slli_epi32(high, list.low_bits) | (_mm256_srli_epi32(fields, 1) & low_mask);
    const __m256i element = _mm256_slli_epi32(position & column, 5) |
                            (_mm256_srli_epi32(position, 5) & column) | (position & _mm256_set1_epi32(3));
    _mm256_store_si256(reinterpret_cast<__m256i*>(&elements[rank]), element);
    _mm256_store_ps(&values[rank], _mm256_castsi256_ps(weight_bits ^ _mm256_slli_epi32(fields, 31)));
  }
#pragma GCC unroll 8
  for (int rank = 0; rank < count; ++rank) sums[elements[rank]] += values[rank];
  return count;
}

GRADWIRE_AVX2 bool accumulate_list(const Word* words, const List list, int lowest_level, float weight,
                                   float* sums) {
  if (list.count == 0) return true;
  Positions set_bits;
  std::uint16_t* end = set_bits.data();
  for (int bit = 0; bit < list.upper_bits(); bit += 32) {
    const Word slice =
        _bzhi_u32(window(words, list.upper_start + bit), std::min(list.upper_bits() - bit, 32));
    end = avx2::list_set_bits(slice, bit, end);
  }
  if (end - set_bits.data() != list.count) return false;
  const int rank_weight = list.count >= bitmap_entries ? 0 : 1;
  if ((end[-1] - ((list.count - 1) * rank_weight)) << list.low_bits >= tile_elements) return false;

  const Word low_mask = (1U << list.low_bits) - 1;
  int rank = lowest_level == 1 ? accumulate_ones(words, list, set_bits, weight, sums) : 0;
  unsigned start = list.fields_start + (rank * list.field_bits);
  for (; rank < list.count; ++rank, start += list.field_bits) {
    const Word field = _bzhi_u32(window(words, start), list.field_bits);
    const Word position =
        ((set_bits[rank] - (rank * rank_weight)) << list.low_bits) | ((field >> 1) & low_mask);
    const auto size = static_cast<float>(lowest_level + static_cast<int>(field >> (list.low_bits + 1)));
    float& sum = sums[transposed(static_cast<int>(position))];
    sum = __builtin_fmaf(size, float_of(bits_of(weight) ^ (field << 31)), sum);
  }
  return true;
}

GRADWIRE_AVX2 void store8(__m256 values, Float16* to) {
  const __m256 held = _mm256_min_ps(_mm256_set1_ps(65504), _mm256_max_ps(_mm256_set1_ps(-65504), values));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(held, _MM_FROUND_TO_NEAREST_INT));
}

GRADWIRE_AVX2 void store8(__m256 values, BFloat16* to) {
  const __m256 largest = _mm256_set1_ps(float_of(0x7F7F0000U));
  const __m256i bits = _mm256_castps_si256(_mm256_min_ps(largest, _mm256_max_ps(-largest, values)));
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded =
      _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd), 16);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1)));
}

/// Stops at the first eight that hold a NaN, or are not all there. Returns how many it stored.
template <class T>
GRADWIRE_AVX2 int store_numbers(const float* sums, int elements, T* result) {
  int element = 0;
  for (; element + 8 <= elements; element += 8) {
    const __m256 values = avx2::load8(sums + element);
    if (_mm256_movemask_ps(_mm256_cmp_ps(values, values, _CMP_UNORD_Q)) != 0) break;
    store8(values, result + element);
  }
  return element;
}

}  // namespace

bool accumulate_avx2(const Word* words, TileShape shape, float weight, float* sums) {
  return accumulate_list(words, shape.ones_list(), 1, weight, sums) &&
         accumulate_list(words, shape.larger_list(), 2, weight, sums);
}

void store_avx2(const float* sums, int elements, DType dtype, void* result, bool large) {
  with_gradient_type(dtype, [&]<class T>(T /*type*/) {
    int stored = 0;
    if constexpr (!std::is_same_v<T, float>) {
      stored = store_numbers(sums, elements, static_cast<T*>(result));
    } else if (large && reinterpret_cast<std::uintptr_t>(result) % sizeof(__m128) == 0) {
      // These stores do not read their lines first.
      for (; stored + 4 <= elements; stored += 4)
        _mm_stream_ps(static_cast<T*>(result) + stored, _mm_loadu_ps(sums + stored));
      _mm_sfence();
    }
    plain_kernels().store(sums + stored, elements - stored, dtype, static_cast<T*>(result) + stored, large);
  });
}

}  // namespace gradwire::native

#endif
