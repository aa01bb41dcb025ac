#include <algorithm>
#include <cstdlib>

#include "core/fail.hpp"
#include "encode/cpu/tile_kernels.hpp"

namespace gradwire::native {
namespace {

void put_bits(Word* words, int start, Word value) {
  for (int bit = start; value != 0; ++bit, value >>= 1) words[bit / 32] |= (value & 1U) << (bit % 32);
}

int get_bits(const Word* words, int start, int count) {
  Word value = 0;
  for (int bit = start + count - 1; bit >= start; --bit)
    value = (value << 1) | ((words[bit / 32] >> (bit % 32)) & 1U);
  return static_cast<int>(value);
}

void add(const TileSource& source, TileWork& work) {
  work.largest_gradient_bits = 0;
  work.largest_sum_bits = 0;
  work.finite = true;
  with_gradient_type(source.dtype, [&]<class T>(T /*type*/) {
    for (int element = 0; element < source.elements; ++element) {
      float gradient = widen(static_cast<const T*>(source.gradient)[element]);
      if (magnitude_bits(source.residual[element] + gradient) >= overflow_bits) {
        work.finite = false;
        gradient = 0;
      }
      work.sums[element] = source.residual[element] + gradient;
      work.largest_gradient_bits = std::max(work.largest_gradient_bits, magnitude_bits(gradient));
      work.largest_sum_bits = std::max(work.largest_sum_bits, magnitude_bits(work.sums[element]));
    }
  });
}

void pack(const List& list, bool larger, TileWork& work) {
  int rank = 0;
  for (int position = 0; position < tile_elements; ++position) {
    const int level = work.levels[position];
    if (larger ? std::abs(level) < 2 : std::abs(level) != 1) continue;
    const int upper_bit = list.count >= bitmap_entries ? position : (position >> list.low_bits) + rank;
    put_bits(work.words.data(), list.upper_start + upper_bit, 1);
    put_bits(work.words.data(), list.fields_start + (rank * list.field_bits),
             field_of(level < 0, position, list.low_bits, larger ? std::abs(level) - 2 : 0));
    ++rank;
  }
}

void round(const TileSource& source, const TileSource& /*next*/, const RoundingRule& rule, int limit,
           TileWork& work) {
  int ones = 0;
  int larger = 0;
  int top_level = 0;
  work.levels.fill(0);
  work.largest_residual_bits = 0;
  for (int element = 0; element < source.elements; ++element) {
    const float level = level_of(work.sums[element], rule.inverse_step_size, static_cast<float>(limit),
                                 rule.toward_zero, rule.head_start);
    source.residual[element] = residual_of(work.sums[element], level, rule.step_size);
    work.largest_residual_bits =
        std::max(work.largest_residual_bits, magnitude_bits(source.residual[element]));
    work.levels[transposed(element)] = static_cast<std::int16_t>(level);
    const int size = std::abs(static_cast<int>(level));
    ones += size == 1 ? 1 : 0;
    larger += size > 1 ? 1 : 0;
    top_level = std::max(top_level, size);
  }
  work.shape = TileShape::of_levels(ones, larger, top_level);
  std::fill_n(work.words.begin(), work.shape.words(), 0);
  pack(work.shape.ones_list(), false, work);
  pack(work.shape.larger_list(), true, work);
}

void take_back(const TileSource& source, const RoundingRule& rule, TileWork& work) {
  for (int element = 0; element < source.elements; ++element) {
    work.sums[element] = source.residual[element] =
        refund(source.residual[element], work.levels[transposed(element)], rule.step_size);
  }
}

bool accumulate_list(const Word* words, const List& list, int lowest_level, float weight, float* sums) {
  int rank = 0;
  for (int bit = 0; bit < list.upper_bits(); ++bit) {
    if (get_bits(words, list.upper_start + bit, 1) == 0) continue;
    if (rank == list.count) return false;
    const int field = get_bits(words, list.fields_start + (rank * list.field_bits), list.field_bits);
    const int low = (field >> 1) & ((1 << list.low_bits) - 1);
    const int position = list.count >= bitmap_entries ? bit : ((bit - rank) << list.low_bits) | low;
    if (position >= tile_elements) return false;
    const auto size = static_cast<float>(lowest_level + (field >> (list.low_bits + 1)));
    float& sum = sums[position];
    sum = std::fma((field & 1) != 0 ? -size : size, weight, sum);
    ++rank;
  }
  return rank == list.count;
}

bool accumulate(const Word* words, TileShape shape, float weight, float* sums) {
  return accumulate_list(words, shape.ones_list(), 1, weight, sums) &&
         accumulate_list(words, shape.larger_list(), 2, weight, sums);
}

void store(const float* sums, int elements, DType dtype, void* result, bool /*large*/) {
  with_gradient_type(dtype, [&]<class T>(T /*type*/) {
    for (int element = 0; element < elements; ++element)
      static_cast<T*>(result)[element] = narrow<T>(sums[transposed(element)]);
  });
}

}  // namespace

const TileKernels& kernels_for(Simd simd) {
  if (simd == Simd::none) return plain_kernels();
#ifdef __x86_64__
  if (simd == best_simd()) return avx2_kernels();
#endif
  fail(ErrorCode::unavailable, "this CPU lacks ", name_of(simd));
}

const TileKernels& plain_kernels() {
  static constexpr TileKernels kernels{add, round, take_back, accumulate, store, [] {}};
  return kernels;
}

}  // namespace gradwire::native
