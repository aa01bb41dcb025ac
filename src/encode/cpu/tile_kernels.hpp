#pragma once

#include <array>

#include "encode/step_size_policy.hpp"
#include "gradwire/device.hpp"

namespace gradwire::native {

/// One tile's part of a gradient and of its residual.
struct TileSource {
  const void* gradient = nullptr;
  DType dtype = DType::float32;
  float* residual = nullptr;
  int elements = 0;
};

/// A tile on its way into a message.
struct TileWork {
  alignas(32) std::array<float, tile_elements> sums;           ///< Residual plus gradient, by element.
  alignas(32) std::array<std::int16_t, tile_elements> levels;  ///< By position.
  alignas(32) std::array<Word, max_tile_words + 8> words;      ///< With slack for wide stores.
  alignas(32) std::array<float, tile_elements> unscaled;       ///< The gradient, if it has a loss scale.
  TileShape shape;
  Word largest_gradient_bits;
  Word largest_sum_bits;
  Word largest_residual_bits;
  bool finite;
};

/// The loops over one tile. Every set gives the same bits.
struct TileKernels {
  /// Fills sums, largest_gradient_bits, largest_sum_bits and finite. A sum that is not finite leaves its
  /// gradient out.
  void (*add)(const TileSource& source, TileWork& work);
  /// Rounds the sums to levels of at most `limit`, stores the new residual, and fills shape, words and
  /// largest_residual_bits. `next` is only prefetched.
  void (*round)(const TileSource& source, const TileSource& next, const RoundingRule& rule, int limit,
                TileWork& work);
  /// Takes the levels back into the residual, and into the sums.
  void (*take_back)(const TileSource& source, const RoundingRule& rule, TileWork& work);
  /// Adds `weight` times a tile's levels to a tile of sums, which are by position. Returns false if the bits
  /// contradict the shape, which must be valid.
  bool (*accumulate)(const Word* words, TileShape shape, float weight, float* sums);
  /// Stores the sums of the first `elements` as `dtype`. A `large` result is part of a tensor that no cache
  /// holds.
  void (*store)(const float* sums, int elements, DType dtype, void* result, bool large);
  /// Lets other threads see the large results that this one has stored. It waits for memory, so it is too
  /// slow for each tile.
  void (*finish_stores)();
};

/// The reference: one element and one bit at a time.
const TileKernels& plain_kernels();
#ifdef __x86_64__
const TileKernels& avx2_kernels();
bool accumulate_avx2(const Word* words, TileShape shape, float weight, float* sums);
void store_avx2(const float* sums, int elements, DType dtype, void* result, bool large);
#endif
/// Throws if this CPU lacks `simd`.
const TileKernels& kernels_for(Simd simd);

}  // namespace gradwire::native
