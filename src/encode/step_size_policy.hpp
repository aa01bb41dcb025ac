#pragma once

// How a segment's step size follows from its sample and its last step; docs/design.md gives the reasons.
// The CPU and the GPU both run this code, on IEEE operations alone, and get the same bits.

#include "encode/guard.hpp"

namespace gradwire::native {

namespace policy {

/// The peak's level at the finest step size. Under max_level, so that a larger value still has room: much
/// room where the sample is too empty to warn of one.
inline constexpr float peak_level = 16384;
inline constexpr float sparse_peak_level = 1024;
inline constexpr Word sparse_sample = 64;

/// A step size above this many times the largest magnitude gives way to that magnitude.
inline constexpr float overshoot = 1.25F;
/// Under this many bits an element, deferred tiles wait so long that training suffers. There a step size
/// gives way only if it sends nothing.
inline constexpr float low_budget = 0.75F;
/// A residual is drained while rounding to nearest would send this many times the entries that the gradient
/// explains.
inline constexpr float drain_margin = 2;
/// A skipped step that raised the largest residual this many times was a blow-up.
inline constexpr float blow_up = 4;

GRADWIRE_HD float finest_step_size(float peak, float level = peak_level) {
  return std::fmax(peak / level, min_step_size);
}

/// The smallest step size from `finest` up, to 1 part in 2048, whose payload is predicted to fit `words`.
/// `last_of_32(test)` gives the highest index under 32 that passes `test`, or -1.
template <class Search>
GRADWIRE_HD float fitting_step_size(const Histogram& histogram, const SizeModel& model, float words,
                                    float finest, Search last_of_32) {
  const auto step_size_at = [](Word bits) {
    return float_of(bits < bits_of(max_step_size) ? bits : bits_of(max_step_size));
  };
  constexpr int last_shift = 12;
  Word too_fine = bits_of(finest);
  GRADWIRE_KEEP_LOOP
  for (int shift = last_shift + 10; shift >= last_shift; shift -= 5) {
    const int index = last_of_32([&](int candidate) {
      return model.words(histogram, step_size_at(too_fine + (candidate << shift))) > words;
    });
    if (index < 0) return finest;
    too_fine += index << shift;
  }
  return step_size_at(too_fine + (1 << last_shift));
}

/// How many entries these gradients would cause if residuals were spread evenly over a step size: the sum of
/// min(magnitude / step_size, 1), by octaves.
GRADWIRE_HD float entries_caused_by(const Histogram& gradients, float step_size) {
  constexpr float middle_of_octave = 1.4F;
  float entries = 0;
  float share = 1;
  GRADWIRE_KEEP_LOOP
  for (int octave = 0; octave < 14; ++octave) {
    share /= 2;
    entries += share * gradients.above(middle_of_octave * share * step_size);
  }
  return entries;
}

/// A step size that fits only by sending next to nothing new gives way to one that sends the largest
/// magnitude.
GRADWIRE_HD float step_size_that_sends(const Segment& segment, float fitting, float largest,
                                       float dead_zone) {
  constexpr float just_under = 1 - 0x1p-10F;
  if (dead_zone == 1) return std::fmin(fitting, just_under * largest);
  const float most = segment.bits() >= low_budget ? std::fmin(overshoot, 1 / dead_zone) : 1 / dead_zone;
  return fitting < most * largest ? fitting : largest;
}

/// Whether most of what `step_size` would send is old rounding error. Rounding that to nearest only turns its
/// sign, while rounding toward zero removes it.
GRADWIRE_HD bool needs_draining(const Sample& sample, float step_size, float dead_zone) {
  return sample.sums.above(dead_zone * step_size) >
         drain_margin * entries_caused_by(sample.gradients, step_size);
}

/// Learns how far the prediction, which ignores how values cluster, was from the last step's real size.
GRADWIRE_HD void calibrate(SegmentHistory& history, int capacity) {
  const auto wanted = static_cast<float>(history.measured.wanted_words);
  if (std::fmin(wanted, history.predicted_words) < static_cast<float>(capacity) / 4) return;
  const float ratio = std::fmin(std::fmax(wanted / history.predicted_words, 0.5F), 2.0F);
  history.estimates.calibration +=
      (ratio - history.estimates.calibration) * (history.steps == 1 ? 1.0F : 0.25F);
}

/// `budgeted` is the step size that the budget forces, or 0 if there is room for the finest. A step whose
/// sample holds no gradient is no evidence either way.
template <class Search>
GRADWIRE_HD void watch_for_stale_residual(SegmentHistory& history, const Sample& sample,
                                          const Segment& segment, const SizeModel& model, float words,
                                          float budgeted, Search last_of_32) {
  if (sample.gradients.counts[0] == 0) return;
  Estimates& estimates = history.estimates;
  const float octave = guard::octave_of(sample.gradients, last_of_32);
  if (guard::has_fallen(estimates, octave)) {
    // The last step's largest gradient may be the spike itself.
    const float largest = float_of(sample.gradients.largest_bits);
    const float needed =
        fitting_step_size(sample.gradients, model, words, finest_step_size(largest), last_of_32);
    if (guard::is_stale(estimates, segment, budgeted, needed)) {
      guard::count_stale_step(estimates, history.steps, octave, std::fmin(needed, largest) / 4);
      return;
    }
  }
  estimates.stale_steps = 0;
}

}  // namespace policy

/// Starts a step, before its sample is taken: sets rule.clip. `skipped_steps` is the count in the totals.
GRADWIRE_HD void begin_step(SegmentHistory& history, Word skipped_steps) {
  const float owed = float_of(history.measured.largest_residual_bits);
  const bool skipped = skipped_steps != history.skipped_steps && history.steps > 0;
  // Beside an inf there are often huge finite values, whose rounding errors must not reach later steps.
  const bool blown_up = skipped && owed > policy::blow_up * history.largest_residual_before;
  if (blown_up) {
    history.estimates = history.estimates_before;
    history.measured = {.first_deferred_tile = history.measured.first_deferred_tile};
  }
  history.rule.clip =
      blown_up ? std::fmax(history.largest_residual_before, min_step_size) : history.estimates.next_clip;
  history.rule.clip_by_guard = !blown_up && history.rule.clip > 0;
  if (history.rule.clip > 0) history.measured.largest_residual_bits = bits_of(history.rule.clip);
  if (history.rule.clip_by_guard) history.estimates.peak = 0;
  history.estimates.next_clip = 0;
  history.estimates_before = history.estimates;
  history.largest_residual_before = history.steps > 0 ? float_of(history.measured.largest_residual_bits) : 0;
  history.skipped_steps = skipped_steps;
}

/// Completes the rule from the step's sample, which saw the residual as it is carried over.
template <class Search>
GRADWIRE_HD void choose_rule(SegmentHistory& history, const Sample& sample, const Segment& segment,
                             float inverse_scale, const Method& method, Search last_of_32) {
  Estimates& estimates = history.estimates;
  const Measurements last = history.measured;
  policy::calibrate(history, segment.capacity);

  // The sample can miss a few large elements; the last step saw them all. A tensor that gets no gradient
  // keeps its peak, and is ready for the next one.
  const float largest = std::fmax(float_of(sample.sums.largest_bits), float_of(last.largest_residual_bits));
  if (last.largest_gradient_bits != 0) {
    estimates.peak = std::fmax(estimates.peak / 4, float_of(last.largest_gradient_bits));
    estimates.sparse = history.sampled_gradients < policy::sparse_sample;
  }
  estimates.peak = std::fmax(estimates.peak, largest);
  history.sampled_gradients = sample.gradients.counts[0];
  const bool blind = estimates.sparse && history.sampled_gradients < policy::sparse_sample;
  const float finest =
      policy::finest_step_size(estimates.peak, blind ? policy::sparse_peak_level : policy::peak_level);

  // With few tiles the size is less predictable, and one deferred tile is a large share.
  const float fill = 0.96F - (0.08F / std::sqrt(static_cast<float>(segment.tiles)));
  const float words = fill * static_cast<float>(segment.capacity) / estimates.calibration;
  float dead_zone = method.toward_zero ? 1 : segment.dead_zone.after(history.steps);
  SizeModel model(segment, sample.elements, dead_zone);
  float fitting = policy::fitting_step_size(sample.sums, model, words, finest, last_of_32);
  if (method.guard) {
    policy::watch_for_stale_residual(history, sample, segment, model, words, fitting > finest ? fitting : 0,
                                     last_of_32);
  }

  if (dead_zone < 1 && method.fixed_step_size == 0 && fitting > finest &&
      policy::needs_draining(sample, fitting, dead_zone)) {
    dead_zone = 1;
    model = SizeModel(segment, sample.elements, dead_zone);
    fitting = policy::fitting_step_size(sample.sums, model, words, finest, last_of_32);
  }
  RoundingRule& rule = history.rule;
  rule.toward_zero = dead_zone > nearest_dead_zone;
  rule.head_start = 1 - dead_zone;
  const float ceiling = std::fmax(segment.ceiling * inverse_scale, min_step_size);
  const float chosen = std::fmax(policy::step_size_that_sends(segment, fitting, largest, dead_zone), finest);
  rule.step_size = method.fixed_step_size > 0 ? method.fixed_step_size : std::fmin(chosen, ceiling);
  rule.level_limit = static_cast<int>(std::fmin(std::fmax(ceiling / rule.step_size, 1.0F), float{max_level}));
  rule.inverse_step_size = 1.0F / rule.step_size;
  rule.first_tile = last.first_deferred_tile;
  history.predicted_words = model.words(sample.sums, rule.step_size);
  const float fitting_share =
      static_cast<float>(segment.capacity) / (history.predicted_words * estimates.calibration);
  rule.likely_tiles = static_cast<int>(std::fmin(fitting_share, 1.0F) * static_cast<float>(segment.tiles));
  history.measured = {};
  ++history.steps;
}

}  // namespace gradwire::native
