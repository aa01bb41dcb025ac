#pragma once

// When to clip a residual that is far larger than the gradients it serves; docs/design.md gives the reasons.

#include "encode/sample.hpp"
#include "encode/segment_history.hpp"

namespace gradwire::native::guard {

/// The gradient must stay `fall_octaves` under its recent size for `patience` steps in a row.
inline constexpr int patience = 5;
inline constexpr float fall_octaves = 7;
inline constexpr float forgotten_octaves_per_step = 1.0F / 128;
/// On the first of them the step size must be this many times what such a gradient settles at,
inline constexpr float first_margin = 4;
/// and on the others this many times what it needs alone.
inline constexpr float later_margin = 1.25F;
/// Large gradients that keep coming back are rare ones, not spikes.
inline constexpr int max_strikes = 2;
inline constexpr Word strike_memory_steps = 100;

/// Log2, plus 127, of the size that an eighth of the histogram's magnitudes reach.
template <class Search>
GRADWIRE_HD float octave_of(const Histogram& histogram, Search last_of_32) {
  const Word eighth = (histogram.counts[0] + 7) / 8;
  const int coarse = 128 * last_of_32([&](int index) { return histogram.counts[128 * index] >= eighth; });
  const int fine =
      4 * last_of_32([&](int index) { return histogram.counts[coarse + (4 * index)] >= eighth; });
  return static_cast<float>(coarse + fine) / 16;
}

/// Notes this step's gradient, and tells whether it is far under recent ones.
GRADWIRE_HD bool has_fallen(Estimates& estimates, float octave) {
  estimates.recent_octave = std::fmax(octave, estimates.recent_octave - forgotten_octaves_per_step);
  return octave <= estimates.recent_octave - fall_octaves;
}

/// Whether `step_size` is too coarse for a gradient that alone would get `needed`.
GRADWIRE_HD bool is_stale(const Estimates& estimates, const Segment& segment, float step_size, float needed) {
  if (estimates.stale_steps > 0) return step_size > later_margin * needed;
  // With a residual, a step size settles above what the gradient alone needs: the more so, the fewer the
  // bits.
  return step_size > first_margin * needed * std::fmin(std::fmax(2 / segment.bits(), 1.0F), 8.0F);
}

/// Counts a stale step, and when patience runs out has the next step clip the residual.
GRADWIRE_HD void count_stale_step(Estimates& estimates, Word step_number, float octave, float clip) {
  if (++estimates.stale_steps < patience) return;
  const bool soon = step_number - estimates.last_strike_step < strike_memory_steps;
  estimates.strikes = soon ? estimates.strikes + 1 : 1;
  estimates.last_strike_step = step_number;
  estimates.recent_octave = octave;
  estimates.stale_steps = 0;
  if (estimates.strikes <= max_strikes) estimates.next_clip = clip;
}

}  // namespace gradwire::native::guard
