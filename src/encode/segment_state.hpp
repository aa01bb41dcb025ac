#pragma once

// All that a segment keeps between steps, beside its residual.

#include "encode/format.hpp"

namespace gradwire::native {

/// What encoding found out about the whole segment, for the next step.
struct Outcome {
  Word wanted_words = 0;
  Word largest_gradient_bits = 0;
  Word largest_owed_bits = 0;  ///< In the residual.
  int first_deferred_tile = 0;
};

/// What the tiles of a segment need to know.
struct Plan {
  float step = 0;
  float inverse_step = 0;
  int level_limit = 0;
  float clip = 0;  ///< If not 0, the residual is first clamped to this size.
  int first_tile = 0;
  int likely_tiles = 0;  ///< About how many will fit. It changes only the speed.
  bool clip_by_guard = false;
  bool toward_zero = false;
};

/// What past steps have taught.
struct History {
  float calibration = 1;  ///< Real size over predicted size, smoothed.
  float peak = 0;         ///< The largest recent magnitude.
  bool sparse = false;    ///< The last gradient that was not all zero left the sample nearly empty.

  float recent_octave = 0;  ///< The highest recent log2 of the gradient's size, plus 127.
  int stale_steps = 0;
  int verdicts = 0;  ///< Of the guard, each soon after the one before.
  Word last_verdict_step = 0;
  float next_clip = 0;
};

struct SegmentState {
  Plan plan;
  Outcome outcome;
  History history;
  Word steps = 0;
  float predicted_words = 0;  ///< For the step in `plan`.
  Word sampled_gradients = 0;

  /// To undo what a skipped step taught, and what it left in the residual.
  History history_before;
  float owed_before = 0;
  Word skipped_steps = 0;
};

}  // namespace gradwire::native
