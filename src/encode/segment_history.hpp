#pragma once

// All that a segment keeps between steps, beside its residual.

#include "encode/format.hpp"

namespace gradwire::native {

/// What encoding found out about the whole segment, for the next step.
struct Measurements {
  Word wanted_words = 0;
  Word largest_gradient_bits = 0;
  Word largest_residual_bits = 0;
  int first_deferred_tile = 0;
};

/// What the tiles of a segment need to know.
struct RoundingRule {
  float step_size = 0;
  float inverse_step_size = 0;
  int level_limit = 0;
  float clip = 0;  ///< If not 0, the residual is first clamped to this size.
  int first_tile = 0;
  int likely_tiles = 0;  ///< About how many will fit. It changes only the speed.
  float head_start =
      0;  ///< With toward_zero, by how many step sizes a magnitude may fall short of its level.
  bool clip_by_guard = false;
  bool toward_zero = false;
};

/// What past steps have taught.
struct Estimates {
  float calibration = 1;  ///< Real size over predicted size, smoothed.
  float peak = 0;         ///< The largest recent magnitude.
  bool sparse = false;    ///< The last gradient that was not all zero left the sample nearly empty.

  float recent_octave = 0;  ///< The highest recent log2 of the gradient's size, plus 127.
  int stale_steps = 0;
  int strikes = 0;  ///< How often the guard has found the residual stale, each time soon after the last.
  Word last_strike_step = 0;
  float next_clip = 0;
};

struct SegmentHistory {
  RoundingRule rule;
  Measurements measured;
  Estimates estimates;
  Word steps = 0;
  float predicted_words = 0;  ///< The prediction for `rule`.
  Word sampled_gradients = 0;

  /// Without rollback, these undo what a skipped step taught, and what it left in the residual.
  Estimates estimates_before;
  float largest_residual_before = 0;
  Word skipped_steps = 0;  ///< The count in the totals when its last step began.

  /// For an owner that counts no skipped steps in the totals: tells this segment that its last step was one.
  GRADWIRE_HD void note_skipped_step() { skipped_steps = 1; }
};

}  // namespace gradwire::native
