#ifdef __x86_64__

#include <algorithm>

#include "core/avx2.hpp"
#include "encode/cpu/tile_kernels.hpp"

namespace gradwire::native {
namespace {

/// Up to this width, a field fits four bytes wherever it starts in the first. Wider ones are rare.
constexpr int max_field_bits = 25;

/// Reads a list's fields eight at a time. Eight fields fill whole bytes, so one shuffle serves all groups.
class FieldReader {
 public:
  GRADWIRE_AVX2 FieldReader(const std::uint8_t* tile, const List& list)
      : at_(tile + (list.fields_start / 8)),
        stride_(list.field_bits),
        second_half_(((list.fields_start % 8) + (4 * list.field_bits)) / 8) {
    const auto start = [&](int lane) {
      return (list.fields_start % 8) + (lane * list.field_bits) - (lane < 4 ? 0 : 8 * second_half_);
    };
    const __m256i starts =
        _mm256_setr_epi32(start(0), start(1), start(2), start(3), start(4), start(5), start(6), start(7));
    bytes_ = _mm256_add_epi32(_mm256_mullo_epi32(_mm256_srli_epi32(starts, 3), _mm256_set1_epi32(0x01010101)),
                              _mm256_set1_epi32(0x03020100));
    shifts_ = starts & _mm256_set1_epi32(7);
  }

  /// Each lane has a field in its low bits, and later bits of the list above. It reads up to 29 bytes.
  GRADWIRE_AVX2 __m256i next() {
    const __m256i halves =
        _mm256_setr_m128i(avx2::load_half_vector(at_), avx2::load_half_vector(at_ + second_half_));
    at_ += stride_;
    return _mm256_srlv_epi32(_mm256_shuffle_epi8(halves, bytes_), shifts_);
  }

 private:
  const std::uint8_t* at_;
  int stride_;
  int second_half_;
  __m256i bytes_;
  __m256i shifts_;
};

/// Eight entries of a list.
struct Entries {
  alignas(32) std::array<Word, 8> positions;
  alignas(32) std::array<float, 8> levels;
};

/// `set_bits` has the numbers of the upper part's set bits. Lanes past the list's end get any values.
template <bool Larger>
GRADWIRE_AVX2 void unpack(const std::uint8_t* tile, const List list, const std::uint16_t* set_bits,
                          Entries* out) {
  FieldReader reader(tile, list);
  const __m256i low_bits = _mm256_set1_epi32(list.low_bits);
  const __m256i low_mask = _mm256_set1_epi32((1 << list.low_bits) - 1);
  const __m256i rest_mask = _mm256_set1_epi32((1 << (list.field_bits - 1)) - 1);
  // In a bitmap, an entry's bit does not depend on its rank.
  const __m256i counts_ranks = _mm256_set1_epi32(list.count < bitmap_entries ? -1 : 0);
  __m256i ranks = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7) & counts_ranks;
#pragma GCC unroll 2
  for (int rank = 0; rank < list.count; rank += 8, ++out) {
    const __m256i fields = reader.next();
    const __m256i rest = _mm256_srli_epi32(fields, 1) & rest_mask;
    const __m256i high =
        _mm256_sub_epi32(_mm256_cvtepu16_epi32(avx2::load_half_vector(set_bits + rank)), ranks);
    _mm256_store_si256(reinterpret_cast<__m256i*>(out->positions.data()),
                       _mm256_sllv_epi32(high, low_bits) | (Larger ? rest & low_mask : rest));
    const __m256 sizes =
        Larger ? _mm256_cvtepi32_ps(_mm256_srlv_epi32(rest, low_bits)) + 2 : _mm256_set1_ps(1);
    _mm256_store_ps(out->levels.data(),
                    _mm256_or_ps(sizes, _mm256_castsi256_ps(_mm256_slli_epi32(fields, 31))));
    ranks = _mm256_add_epi32(ranks, _mm256_set1_epi32(8) & counts_ranks);
  }
}

GRADWIRE_AVX2 void add_entries(const Entries* entries, int count, float weight, float* sums) {
  const auto add = [&](Word position, int lane) GRADWIRE_AVX2 {
    sums[position] = __builtin_fmaf(entries->levels[lane], weight, sums[position]);
  };
  for (const Entries* end = entries + (count / 8); entries != end; ++entries) {
    // Loads limit this loop, so one of them fetches two positions.
    for (int lane = 0; lane < 8; lane += 2) {
      std::uint64_t pair = 0;
      std::memcpy(&pair, &entries->positions[lane], sizeof pair);
      add(static_cast<Word>(pair), lane);
      add(pair >> 32, lane + 1);
    }
  }
  for (int lane = 0; lane < count % 8; ++lane) add(entries->positions[lane], lane);
}

/// Each stage has a loop of its own, because loads that closely follow the stores into `sums` wait for them.
template <bool Larger>
GRADWIRE_AVX2 bool accumulate_list(const std::uint8_t* tile, const List list, float weight, float* sums) {
  if (list.count == 0) return true;
  // Whole bytes are listed, and the bits that do not belong to the upper part are then cut from both ends.
  const std::uint8_t* first_byte = tile + (list.upper_start / 8);
  const std::uint8_t* last_byte = tile + (list.fields_start / 8);
  std::array<std::uint16_t, tile_elements + 32> listed;
  const std::uint16_t* begin =
      listed.data() + __builtin_popcount(_bzhi_u32(*first_byte, list.upper_start % 8));
  const std::uint16_t* end =
      avx2::list_set_bits({first_byte, last_byte + 1}, -(list.upper_start % 8), listed.data()) -
      __builtin_popcount(*last_byte >> (list.fields_start % 8));
  if (end - begin != list.count) return false;
  const int last_high = end[-1] - (list.count < bitmap_entries ? list.count - 1 : 0);
  if (last_high << list.low_bits >= tile_elements) return false;

  std::array<Entries, tile_elements / 8> entries;
  unpack<Larger>(tile, list, begin, entries.data());
  add_entries(entries.data(), list.count, weight, sums);
  return true;
}

/// The sums of neighbouring groups of four elements lie this many positions apart.
constexpr int group_stride = 128;

GRADWIRE_AVX2 __m256 load_groups(const float* sums, int first, int second) {
  return _mm256_loadu2_m128(sums + (second * group_stride), sums + (first * group_stride));
}

/// Streaming stores do not read their lines first.
template <bool Streams>
GRADWIRE_AVX2 void store_bytes(__m128i bytes, void* to) {
  auto* vector = static_cast<__m128i*>(to);
  Streams ? _mm_stream_si128(vector, bytes) : _mm_storeu_si128(vector, bytes);
}

// Each store16 stores the 16 elements whose first sum is at `sums`. It returns a 16-bit lane for each, whose
// magnitude reaches largest_finite if the sum is NaN or may be too large for the type. It is then stored
// wrongly.

template <class T>
constexpr std::int16_t largest_finite = std::is_same_v<T, Float16> ? 0x7BFF : 0x7F7F;

template <bool Streams>
GRADWIRE_AVX2 __m256i store16(const float* sums, float* to) {
  for (int group = 0; group < 4; ++group)
    store_bytes<Streams>(avx2::load_half_vector(sums + (group * group_stride)), to + (4 * group));
  return _mm256_setzero_si256();
}

template <bool Streams>
GRADWIRE_AVX2 __m256i store16(const float* sums, Float16* to) {
  const __m128i first = _mm256_cvtps_ph(load_groups(sums, 0, 1), _MM_FROUND_TO_NEAREST_INT);
  const __m128i second = _mm256_cvtps_ph(load_groups(sums, 2, 3), _MM_FROUND_TO_NEAREST_INT);
  store_bytes<Streams>(first, to);
  store_bytes<Streams>(second, to + 8);
  return _mm256_setr_m128i(first, second);
}

template <bool Streams>
GRADWIRE_AVX2 __m256i store16(const float* sums, BFloat16* to) {
  const __m256i halves_apart =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i first = _mm256_shuffle_epi8(_mm256_castps_si256(load_groups(sums, 0, 2)), halves_apart);
  const __m256i second = _mm256_shuffle_epi8(_mm256_castps_si256(load_groups(sums, 1, 3)), halves_apart);
  const __m256i low = _mm256_unpacklo_epi64(first, second);
  const __m256i high = _mm256_unpackhi_epi64(first, second);
  // The low half's top bit rounds up. Taking 1 from it first makes a tie round down, where that is even.
  const __m256i is_even = _mm256_andnot_si256(high, _mm256_set1_epi16(1));
  const __m256i rounded = _mm256_add_epi16(high, _mm256_srli_epi16(_mm256_subs_epu16(low, is_even), 15));
  store_bytes<Streams>(_mm256_castsi256_si128(rounded), to);
  store_bytes<Streams>(_mm256_extracti128_si256(rounded, 1), to + 8);
  return high;
}

template <bool Streams, class T>
GRADWIRE_AVX2 void store_tile(const float* sums, int elements, T* result) {
  constexpr int row_elements = 128;
  const int in_rows = elements - (elements % row_elements);
  __m256i largest = _mm256_setzero_si256();
  for (int row = 0; row < in_rows; row += row_elements) {
    for (int column = 0; column < row_elements; column += 16) {
      const __m256i lanes = store16<Streams>(sums + (row / 32) + (column * 32), result + row + column);
      largest = _mm256_max_epi16(largest, lanes & _mm256_set1_epi16(0x7FFF));
    }
  }
  const bool in_range =
      _mm256_movemask_epi8(_mm256_cmpgt_epi16(_mm256_set1_epi16(largest_finite<T>), largest)) == -1;
  for (int element = in_range ? in_rows : 0; element < elements; ++element)
    result[element] = narrow<T>(sums[transposed(element)]);
}

}  // namespace

bool accumulate_avx2(const Word* words, TileShape shape, float weight, float* sums) {
  if (shape.larger_list().field_bits > max_field_bits)
    return plain_kernels().accumulate(words, shape, weight, sums);
  // The copy has room for the wide loads, which could otherwise pass the end of the message.
  std::array<std::uint8_t, (max_tile_words * sizeof(Word)) + 32> copy;
  std::copy_n(reinterpret_cast<const std::uint8_t*>(words), shape.words() * sizeof(Word), copy.begin());
  return accumulate_list<false>(copy.data(), shape.ones_list(), weight, sums) &&
         accumulate_list<true>(copy.data(), shape.larger_list(), weight, sums);
}

void store_avx2(const float* sums, int elements, DType dtype, void* result, bool large) {
  const bool streams = large && reinterpret_cast<std::uintptr_t>(result) % sizeof(__m128i) == 0;
  with_gradient_type(dtype, [&]<class T>(T /*type*/) {
    (streams ? store_tile<true, T> : store_tile<false, T>)(sums, elements, static_cast<T*>(result));
  });
}

}  // namespace gradwire::native

#endif
