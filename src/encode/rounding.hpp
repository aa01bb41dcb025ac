#pragma once

// The arithmetic of one element, and the rule for a tile that is larger than its whole slot.

#include <algorithm>
#include <cmath>

#include "encode/format.hpp"

namespace gradwire::native {

/// Sums of 2^127 or more count as not finite, so that no rounded value can overflow.
inline constexpr Word overflow_bits = 0x7F000000U;

/// Floats near this one are whole numbers, and their low bits count from it.
inline constexpr float integer_grid = 0x1.8p23F;

/// The options that decide what is sent.
struct Method {
  bool guard = false;
  bool toward_zero = false;
  float decay = 1;
  float fixed_step_size = 0;  ///< 0 if the step size is chosen to fit.
};

/// Neither may be NaN.
GRADWIRE_HD float clamped(float value, float limit) {
#ifdef __CUDA_ARCH__
  return fminf(fmaxf(value, -limit), limit);
#else
  return std::min(std::max(value, -limit), limit);
#endif
}

/// What a step takes over of a residual. A `clip` of 0 is none.
GRADWIRE_HD float carried(float residual, float decay, float clip) {
  // Adding zero turns -0 into 0, so that no sum depends on the sign of a zero.
  const float decayed = (residual * decay) + 0.0F;
  return clip > 0 ? clamped(decayed, clip) : decayed;
}

/// The nearest level with ties to even, or the next toward zero from `head_start` further out. Multiplying by
/// the inverse is part of the format: dividing could pick another level near a tie.
GRADWIRE_HD float level_of(float sum, float inverse_step_size, float limit, bool toward_zero,
                           float head_start) {
  const float level = clamped(sum * inverse_step_size, limit);
  const float cut = toward_zero ? std::trunc(level + std::copysign(head_start, level)) : level;
  return (cut + integer_grid) - integer_grid;
}

GRADWIRE_HD float residual_of(float sum, float level, float step_size) {
  return std::fma(-level, step_size, sum);
}

/// Undoes residual_of: exactly, unless the level was clamped.
GRADWIRE_HD float refund(float residual, float level, float step_size) {
  return std::fma(level, step_size, residual);
}

/// The largest level at which a tile fits `capacity` words. The tile that goes first is clamped to it, so
/// every step makes progress.
GRADWIRE_HD int level_limit_to_fit(TileShape shape, int capacity) {
  while (shape.level_bits > 0 && shape.words() > capacity) --shape.level_bits;
  return shape.words() <= capacity ? (1 << shape.level_bits) + 1 : 1;
}

/// An entry's field in the list of ones (`magnitude` 0) or of larger levels (`magnitude` = |level| - 2).
GRADWIRE_HD Word field_of(bool negative, int position, int low_bits, int magnitude) {
  return static_cast<Word>(negative) | ((position & ((1 << low_bits) - 1)) << 1) |
         (magnitude << (low_bits + 1));
}

}  // namespace gradwire::native
