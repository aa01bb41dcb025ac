#ifdef __x86_64__

#include <algorithm>
#include <cstdlib>

#include "encode/cpu/avx2.hpp"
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
GRADWIRE_AVX2 void round_levels(float* residual, const Plan& plan, int limit, Prefetcher& next,
                                TileWork& work) {
  const bool toward_zero = plan.toward_zero;
  const __m256 step = _mm256_set1_ps(plan.step);
  const __m256 inverse = _mm256_set1_ps(plan.inverse_step);
  const __m256 highest = _mm256_set1_ps(static_cast<float>(limit));
  const __m256 lowest = _mm256_set1_ps(static_cast<float>(-limit));
  __m256i largest = _mm256_setzero_si256();
  for (int row = 0; row < tile_elements; row += 256) {
    for (int column = 0; column < 128; column += 8) {
      __m256i levels[2];
      for (int half = 0; half < 2; ++half) {
        const int element = row + (half * 128) + column;
        const __m256 sums = _mm256_load_ps(&work.sums[element]);
        const __m256 steps = _mm256_min_ps(_mm256_max_ps(_mm256_mul_ps(sums, inverse), lowest), highest);
        levels[half] = toward_zero ? _mm256_cvttps_epi32(steps) : _mm256_cvtps_epi32(steps);
        const __m256 left = _mm256_fnmadd_ps(_mm256_cvtepi32_ps(levels[half]), step, sums);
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

/// One bit for each of 32 comparisons of 16 bits.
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

template <bool Larger>
GRADWIRE_AVX2 void pack(const List list, const Masks& masks, Prefetcher& next, TileWork& work) {
  if (list.count == 0) return;
  Positions positions;
  std::uint16_t* end = positions.data();
  for (int word = 0; word < tile_elements / 32; ++word)
    end = avx2::list_set_bits(masks[word], word * 32, end);

  BitWriter upper(work.words.data(), list.upper_start);
  if (list.count >= bitmap_entries) {
    for (const Word mask : masks) upper.put(mask, 32);
  } else {
    // A byte for each bit takes one independent store an entry.
    alignas(32) std::array<std::uint8_t, (2 * bitmap_entries) + 32> flags;
    std::fill_n(flags.begin(), list.upper_bits() + 32, 0);
    for (int rank = 0; rank < list.count; ++rank) flags[(positions[rank] >> list.low_bits) + rank] = 0x80;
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
  for (; rank + 2 <= list.count; rank += 2) {
    fields.put(field(rank) | (field(rank + 1) << list.field_bits), 2 * list.field_bits);
    if (rank % 8 == 0) next.advance();
  }
  if (rank < list.count) fields.put(field(rank), list.field_bits);
}

GRADWIRE_AVX2 void round(const TileSource& source, const TileSource& next_source, const Plan& plan, int limit,
                         TileWork& work) {
  if (source.elements < tile_elements) {
    plain_kernels().round(source, next_source, plan, limit, work);
    return;
  }
  Prefetcher next(next_source);
  round_levels(source.residual, plan, limit, next, work);

  Masks ones;
  Masks larger;
  int one_count = 0;
  int larger_count = 0;
  const __m256i one = _mm256_set1_epi16(1);
  for (std::size_t word = 0; word < ones.size(); ++word) {
    const __m256i low = _mm256_abs_epi16(avx2::load_vector(&work.levels[word * 32]));
    const __m256i high = _mm256_abs_epi16(avx2::load_vector(&work.levels[(word * 32) + 16]));
    ones[word] = mask_of(_mm256_cmpeq_epi16(low, one), _mm256_cmpeq_epi16(high, one));
    larger[word] = mask_of(_mm256_cmpgt_epi16(low, one), _mm256_cmpgt_epi16(high, one));
    one_count += __builtin_popcount(ones[word]);
    larger_count += __builtin_popcount(larger[word]);
    if (word % 2 == 0) next.advance();
  }
  const float top_level = level_of(float_of(work.largest_sum_bits), plan.inverse_step,
                                   static_cast<float>(limit), plan.toward_zero);
  work.shape = TileShape::of_levels(one_count, larger_count, static_cast<int>(top_level));
  std::fill_n(work.words.begin(), work.shape.words() + 1, 0);
  pack<false>(work.shape.ones_list(), ones, next, work);
  pack<true>(work.shape.larger_list(), larger, next, work);
}

/// The 32 bits from bit `start` on.
GRADWIRE_AVX2 Word window(const Word* words, unsigned start) {
  std::uint64_t pair = 0;
  std::memcpy(&pair, words + (start / 32), sizeof pair);
  return static_cast<Word>(pair >> (start % 32));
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
  unsigned start = list.fields_start;
  for (int rank = 0; rank < list.count; ++rank, start += list.field_bits) {
    const Word field = _bzhi_u32(window(words, start), list.field_bits);
    const Word position =
        ((set_bits[rank] - (rank * rank_weight)) << list.low_bits) | ((field >> 1) & low_mask);
    const auto size = static_cast<float>(lowest_level + static_cast<int>(field >> (list.low_bits + 1)));
    float& sum = sums[transposed(static_cast<int>(position))];
    sum = __builtin_fmaf(size, float_of(bits_of(weight) ^ (field << 31)), sum);
  }
  return true;
}

bool accumulate(const Word* words, TileShape shape, float weight, float* sums) {
  return accumulate_list(words, shape.ones_list(), 1, weight, sums) &&
         accumulate_list(words, shape.larger_list(), 2, weight, sums);
}

}  // namespace

const TileKernels& avx2_kernels() {
  static const TileKernels kernels{add, round, accumulate, plain_kernels().store};
  return kernels;
}

}  // namespace gradwire::native

#endif
