#ifdef __x86_64__

#include <algorithm>
#include <cstdlib>

#include "core/avx2.hpp"
#include "encode/cpu/tile_kernels.hpp"

namespace gradwire::native {
namespace {

using Masks = std::array<Word, tile_elements / 32>;
using Positions = std::array<std::uint16_t, tile_elements + 8>;

/// Returns false, for the plain kernel to take over, if a sum is not finite.
template <class T>
GRADWIRE_AVX2 bool add_finite(const T* gradient, const float* residual, TileWork& work) {
  __m256i largest_gradient = _mm256_setzero_si256();
  __m256i largest_sum = _mm256_setzero_si256();
  for (int element = 0; element < tile_elements; element += 8) {
    const __m256 values = avx2::load8(gradient + element);
    const __m256 sums = _mm256_add_ps(avx2::load8(residual + element), values);
    _mm256_store_ps(&work.sums[element], sums);
    largest_gradient = avx2::raise(largest_gradient, values);
    largest_sum = avx2::raise(largest_sum, sums);
  }
  work.largest_gradient_bits = avx2::largest_lane(largest_gradient);
  work.largest_sum_bits = avx2::largest_lane(largest_sum);
  work.finite = work.largest_sum_bits < overflow_bits;
  return work.finite;
}

void add(const TileSource& source, TileWork& work) {
  with_gradient_type(source.dtype, [&]<class T>(T /*type*/) {
    if (source.elements < tile_elements ||
        !add_finite(static_cast<const T*>(source.gradient), source.residual, work)) {
      plain_kernels().add(source, work);
    }
  });
}

/// Fetches the next tile from memory, a few lines at a time, while this one is worked on in the cache.
class Prefetcher {
 public:
  explicit Prefetcher(const TileSource& next)
      : gradient_(static_cast<const char*>(next.gradient)),
        residual_(reinterpret_cast<const char*>(next.residual)),
        gradient_stride_(16 * size_of(next.dtype)),
        left_(next.elements / 16) {}

  void advance() {
    if (left_ == 0) return;
    __builtin_prefetch(gradient_, 0, 2);
    __builtin_prefetch(residual_, 0, 2);
    gradient_ += gradient_stride_;
    residual_ += 16 * sizeof(float);
    --left_;
  }

 private:
  const char* gradient_;
  const char* residual_;
  std::size_t gradient_stride_;
  int left_;
};

/// Takes two rows of 128 elements at a time, whose groups of four are neighbours by position.
GRADWIRE_AVX2 void round_levels(float* residual, const RoundingRule& rule, int limit, Prefetcher& next,
                                TileWork& work) {
  const bool toward_zero = rule.toward_zero;
  const __m256 head_start = _mm256_set1_ps(rule.head_start);
  const __m256 sign = _mm256_set1_ps(-0.0F);
  const __m256 step_size = _mm256_set1_ps(rule.step_size);
  const __m256 inverse = _mm256_set1_ps(rule.inverse_step_size);
  const __m256 highest = _mm256_set1_ps(static_cast<float>(limit));
  const __m256 lowest = _mm256_set1_ps(static_cast<float>(-limit));
  __m256i largest = _mm256_setzero_si256();
  for (int row = 0; row < tile_elements; row += 256) {
    for (int column = 0; column < 128; column += 8) {
      __m256i levels[2];
      for (int half = 0; half < 2; ++half) {
        const int element = row + (half * 128) + column;
        const __m256 sums = _mm256_load_ps(&work.sums[element]);
        const __m256 ratios = _mm256_min_ps(_mm256_max_ps(_mm256_mul_ps(sums, inverse), lowest), highest);
        const __m256 ahead = _mm256_add_ps(ratios, _mm256_or_ps(head_start, _mm256_and_ps(ratios, sign)));
        levels[half] = toward_zero ? _mm256_cvttps_epi32(ahead) : _mm256_cvtps_epi32(ratios);
        const __m256 left = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(levels[half]), step_size, sums);
        _mm256_storeu_ps(residual + element, left);
        largest = avx2::raise(largest, left);
      }
      auto* at = reinterpret_cast<__m128i*>(&work.levels[(column * 32) + (row / 32)]);
      _mm256_storeu2_m128i(at + 16, at, _mm256_packs_epi32(levels[0], levels[1]));
      if (column % 16 == 0) next.advance();
    }
  }
  work.largest_residual_bits = avx2::largest_lane(largest);
}

/// The signs of 32 values of 16 bits.
GRADWIRE_AVX2 Word mask_of(__m256i low, __m256i high) {
  return _mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xD8));
}

/// Appends bits to zeroed memory without a branch. Each call may store 8 bytes.
class BitWriter {
 public:
  BitWriter(Word* words, int start)
      : at_(reinterpret_cast<std::uint8_t*>(words) + (start / 8)), pending_(*at_), count_(start % 8) {}

  /// `bits` is at most 56.
  GRADWIRE_AVX2 void put(std::uint64_t value, unsigned bits) {
    pending_ |= value << count_;
    std::memcpy(at_, &pending_, sizeof pending_);
    count_ += bits;
    at_ += count_ / 8;
    pending_ >>= count_ & ~7U;
    count_ %= 8;
  }

 private:
  std::uint8_t* at_;
  std::uint64_t pending_;
  unsigned count_;
};

/// A short list takes two entries from each word without a branch, since few words have more.
GRADWIRE_AVX2 void list_positions(const Masks& masks, int count, std::uint16_t* out) {
  constexpr int short_list = 100;
  if (count > short_list) {
    avx2::list_set_bits({reinterpret_cast<const std::uint8_t*>(masks.data()), sizeof masks}, 0, out);
    return;
  }
  for (int base = 0; const Word mask : masks) {
    const int found = __builtin_popcount(mask);
    out[0] = static_cast<std::uint16_t>(base + _tzcnt_u32(mask));
    out[1] = static_cast<std::uint16_t>(base + _tzcnt_u32(_blsr_u32(mask)));
    if (found > 2)
      avx2::list_set_bits({reinterpret_cast<const std::uint8_t*>(&mask), sizeof mask}, base, out);
    out += found;
    base += 32;
  }
}

/// `signs` has a bit for each entry, and is used only for ones.
template <bool Larger>
GRADWIRE_AVX2 void pack(const List list, const Masks& masks, const std::uint8_t* signs, Prefetcher& next,
                        TileWork& work) {
  if (list.count == 0) return;
  Positions positions;
  list_positions(masks, list.count, positions.data());

  BitWriter upper(work.words.data(), list.upper_start);
  if (list.count >= bitmap_entries) {
    for (const Word mask : masks) upper.put(mask, 32);
  } else {
    // A byte for each bit takes one independent store an entry.
    alignas(32) std::array<std::uint8_t, (2 * bitmap_entries) + 32> flags;
    std::fill_n(flags.begin(), list.upper_bits() + 32, 0);
#pragma GCC unroll 8
    for (std::ptrdiff_t rank = 0; rank < list.count; ++rank)
      flags[(std::ptrdiff_t{positions[rank]} >> list.low_bits) + rank] = 0x80;
    for (int bit = 0; bit < list.upper_bits(); bit += 32) {
      upper.put(static_cast<Word>(_mm256_movemask_epi8(avx2::load_vector(&flags[bit]))), 32);
    }
  }

  BitWriter fields(work.words.data(), list.fields_start);
  const auto field = [&](int rank) {
    const int level = work.levels[positions[rank]];
    return std::uint64_t{
        field_of(level < 0, positions[rank], list.low_bits, Larger ? std::abs(level) - 2 : 0)};
  };
  int rank = 0;
  if (!Larger && list.field_bits <= 7) {
    // Each field is made in a byte, and one instruction closes the gaps between eight.
    const std::uint64_t in_bytes = 0x0101010101010101U * ((1U << list.field_bits) - 1);
    for (; rank + 8 <= list.count; rank += 8) {
      const __m128i at = avx2::load_half_vector(&positions[rank]);
      const __m128i lows = _mm_slli_epi16(at, 1) & _mm_set1_epi16(0xFF);
      const std::uint64_t bytes =
          _mm_cvtsi128_si64(_mm_packus_epi16(lows, lows)) | _pdep_u64(signs[rank / 8], 0x0101010101010101U);
      fields.put(_pext_u64(bytes, in_bytes), 8 * list.field_bits);
      next.advance();
    }
  }
  for (; rank + 2 <= list.count; rank += 2) {
    fields.put(field(rank) | (field(rank + 1) << list.field_bits), 2 * list.field_bits);
    if (rank % 8 == 0) next.advance();
  }
  if (rank < list.count) fields.put(field(rank), list.field_bits);
}

GRADWIRE_AVX2 void round(const TileSource& source, const TileSource& next_source, const RoundingRule& rule,
                         int limit, TileWork& work) {
  if (source.elements < tile_elements) {
    plain_kernels().round(source, next_source, rule, limit, work);
    return;
  }
  Prefetcher next(next_source);
  round_levels(source.residual, rule, limit, next, work);

  Masks ones;
  Masks larger;
  std::array<Word, (tile_elements / 32) + 2> signs;
  signs[0] = 0;
  BitWriter sign_writer(signs.data(), 0);
  int one_count = 0;
  int larger_count = 0;
  const __m256i one = _mm256_set1_epi16(1);
  for (std::size_t word = 0; word < ones.size(); ++word) {
    const __m256i signed_low = avx2::load_vector(&work.levels[word * 32]);
    const __m256i signed_high = avx2::load_vector(&work.levels[(word * 32) + 16]);
    const __m256i low = _mm256_abs_epi16(signed_low);
    const __m256i high = _mm256_abs_epi16(signed_high);
    ones[word] = mask_of(_mm256_cmpeq_epi16(low, one), _mm256_cmpeq_epi16(high, one));
    larger[word] = mask_of(_mm256_cmpgt_epi16(low, one), _mm256_cmpgt_epi16(high, one));
    sign_writer.put(_pext_u32(mask_of(signed_low, signed_high), ones[word]), __builtin_popcount(ones[word]));
    one_count += __builtin_popcount(ones[word]);
    larger_count += __builtin_popcount(larger[word]);
    if (word % 2 == 0) next.advance();
  }
  const float top_level = level_of(float_of(work.largest_sum_bits), rule.inverse_step_size,
                                   static_cast<float>(limit), rule.toward_zero, rule.head_start);
  work.shape = TileShape::of_levels(one_count, larger_count, static_cast<int>(top_level));
  std::fill_n(work.words.begin(), work.shape.words() + 1, 0);
  pack<false>(work.shape.ones_list(), ones, reinterpret_cast<const std::uint8_t*>(signs.data()), next, work);
  pack<true>(work.shape.larger_list(), larger, nullptr, next, work);
}

GRADWIRE_AVX2 void take_back(const TileSource& source, const RoundingRule& rule, TileWork& work) {
  if (source.elements < tile_elements) {
    plain_kernels().take_back(source, rule, work);
    return;
  }
  const __m128 step_size = _mm_set1_ps(rule.step_size);
  for (int element = 0; element < tile_elements; element += 4) {
    const __m128i levels = _mm_cvtepi16_epi32(_mm_loadu_si64(&work.levels[transposed(element)]));
    const __m128 sums =
        _mm_fmadd_ps(_mm_cvtepi32_ps(levels), step_size, _mm_loadu_ps(source.residual + element));
    _mm_storeu_ps(source.residual + element, sums);
    _mm_store_ps(&work.sums[element], sums);
  }
}

}  // namespace

const TileKernels& avx2_kernels() {
  static const TileKernels kernels{add, round, take_back, accumulate_avx2, store_avx2, [] { _mm_sfence(); }};
  return kernels;
}

}  // namespace gradwire::native

#endif
