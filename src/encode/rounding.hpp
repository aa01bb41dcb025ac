#pragma once

// The arithmetic of one element, and the rule for a tile that is larger than its whole slot.

#include <cmath>

#include "encode/format.hpp"

namespace gradwire::native {

/// Sums of 2^127 or more count as not finite, so that no rounded value can overflow.
inline constexpr Word overflow_bits = 0x7F000000U;

/// Floats near this one are whole numbers, and their low bits count from it.
inline constexpr float integer_grid = 0x1.8p23F;

GRADWIRE_HD float clamped(float value, float limit) { return std::fmin(std::fmax(value, -limit), limit); }

/// The nearest level, ties to even. Multiplying by the inverse is part of the format: dividing could pick
/// another level near a tie.
GRADWIRE_HD float level_of(float sum, float inverse_step, float limit) {
  return (clamped(sum * inverse_step, limit) + integer_grid) - integer_grid;
}

GRADWIRE_HD float residual_of(float sum, float level, float step) { return std::fma(-level, step, sum); }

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
