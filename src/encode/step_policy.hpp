#pragma once

// How a segment's step size follows from its sample and its last step; docs/design.md gives the reasons.
// The CPU and the GPU both run this code, on IEEE operations alone, and get the same bits.

#include "encode/sample.hpp"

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
  float clip = 0;  ///< If not 0, the residual is first clamped to this size.
  int first_tile = 0;
};

/// All that a segment keeps between steps, beside its residual.
struct SegmentState {
  Plan plan;
  Outcome outcome;
  Word steps = 0;
  float predicted_words = 0;  ///< For the step in `plan`.
  float calibration = 1;      ///< Real size over predicted size, smoothed.
  float peak = 0;             ///< The largest recent magnitude.
  float recent_octave = 0;    ///< The highest recent log2 of the gradient's typical size, plus 127.
  int stale_steps = 0;
  float next_clip = 0;  ///< The guard's decision for the next step.
};

namespace policy {

inline constexpr float min_step = 0x1p-120F;
inline constexpr float max_step = 0x1p126F;
/// The peak's level at the finest step. Half of max_level, so that a larger value still has room.
inline constexpr float peak_level = 16384;
/// A step above this many times the largest magnitude gives way to that magnitude.
inline constexpr float overshoot = 1.25F;
/// The guard acts when, for `patience` steps in a row, the gradient is `fall_octaves` under its recent size
/// and the step is `step_margin` times what such a gradient settles at.
inline constexpr int patience = 5;
inline constexpr float fall_octaves = 7;
inline constexpr float step_margin = 4;
inline constexpr float forgotten_octaves_per_step = 1.0F / 32;

GRADWIRE_HD float finest_step(float peak) { return std::fmax(peak / peak_level, min_step); }

/// The smallest step from `finest` up, to 1 part in 2048, whose payload is predicted to fit `words`.
/// `last_of_32(test)` gives the highest index under 32 that passes `test`, or -1.
template <class Search>
GRADWIRE_HD float fitting_step(const Histogram& histogram, Word sampled, const Segment& segment, float words,
                               float finest, Search last_of_32) {
  const auto step_at = [](Word bits) {
    return float_of(bits < bits_of(max_step) ? bits : bits_of(max_step));
  };
  constexpr int last_shift = 12;
  Word too_fine = bits_of(finest);
  for (int shift = last_shift + 10; shift >= last_shift; shift -= 5) {
    const int index = last_of_32([&](int candidate) {
      return predicted_words(histogram, sampled, segment, step_at(too_fine + (candidate << shift))) > words;
    });
    if (index < 0) return finest;
    too_fine += index << shift;
  }
  return step_at(too_fine + (1 << last_shift));
}

/// Learns how far the prediction, which ignores how values cluster, was from the last step's real size.
GRADWIRE_HD void calibrate(SegmentState& state, int capacity) {
  const auto wanted = static_cast<float>(state.outcome.wanted_words);
  if (std::fmin(wanted, state.predicted_words) < static_cast<float>(capacity) / 4) return;
  const float ratio = std::fmin(std::fmax(wanted / state.predicted_words, 0.5F), 2.0F);
  state.calibration += (ratio - state.calibration) * (state.steps == 1 ? 1.0F : 0.25F);
}

/// Decides whether the next step clips the residual. A step whose sample holds no gradient is no evidence.
template <class Search>
GRADWIRE_HD void guard(SegmentState& state, const Sample& sample, const Segment& segment, float words,
                       float fitting, Search last_of_32) {
  const Word gradients = sample.gradients.counts[0];
  if (gradients == 0) return;
  const float octave = static_cast<float>(sample.gradient_bins) / static_cast<float>(gradients) / 16;
  state.recent_octave = std::fmax(octave, state.recent_octave - forgotten_octaves_per_step);
  const int stale_steps = state.stale_steps + 1;
  state.stale_steps = 0;
  if (octave > state.recent_octave - fall_octaves) return;

  const float largest =
      std::fmax(float_of(sample.gradients.largest_bits), float_of(state.outcome.largest_gradient_bits));
  const float needed =
      fitting_step(sample.gradients, sample.elements, segment, words, finest_step(largest), last_of_32);
  // With a residual, a step settles above what the gradient alone needs: the more so, the fewer the bits.
  const float bits = 32.0F * static_cast<float>(segment.capacity) / static_cast<float>(segment.elements);
  if (fitting <= step_margin * needed * std::fmin(std::fmax(2 / bits, 1.0F), 8.0F)) return;

  if (stale_steps < patience) {
    state.stale_steps = stale_steps;
  } else {
    state.next_clip = std::fmin(needed, largest) / 4;
    state.recent_octave = octave;
  }
}

}  // namespace policy

/// Moves `state` on to the step whose sample is given. The sample saw the residual clamped to next_clip.
template <class Search>
GRADWIRE_HD void plan_step(SegmentState& state, const Sample& sample, const Segment& segment, bool guard,
                           Search last_of_32) {
  const Outcome last = state.outcome;
  const float clip = state.next_clip;
  state.next_clip = 0;
  policy::calibrate(state, segment.capacity);

  // The sample can miss a few large elements; the last step saw them all.
  const float owed = clip > 0 ? clip : float_of(last.largest_owed_bits);
  const float largest = std::fmax(float_of(sample.sums.largest_bits), owed);
  // A tensor that gets no gradient keeps its peak, and is ready for the next one.
  const float kept_peak = last.largest_gradient_bits == 0 ? state.peak : state.peak / 8;
  state.peak = std::fmax(std::fmax(largest, float_of(last.largest_gradient_bits)), clip > 0 ? 0 : kept_peak);

  // With few tiles the size is less predictable, and one deferred tile is a large share.
  const float fill = 0.96F - (0.08F / std::sqrt(static_cast<float>(segment.tiles)));
  const float words = fill * static_cast<float>(segment.capacity) / state.calibration;
  const float finest = policy::finest_step(state.peak);
  const float fitting =
      policy::fitting_step(sample.sums, sample.elements, segment, words, finest, last_of_32);
  const float step = fitting > policy::overshoot * largest ? std::fmax(largest, finest) : fitting;
  if (guard) policy::guard(state, sample, segment, words, fitting, last_of_32);

  state.plan = {step, 1.0F / step, clip, last.first_deferred_tile};
  state.predicted_words = predicted_words(sample.sums, sample.elements, segment, step);
  state.outcome = {};
  ++state.steps;
}

}  // namespace gradwire::native
