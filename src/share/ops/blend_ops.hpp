#pragma once

// How the residuals follow what became of a step's results; docs/design.md derives the weights. The CPU and
// the GPU run the same code.

#include "core/divide.hpp"
#include "share/ops/step_status.hpp"

namespace gradwire {

/// The weights with which a value is formed from what it is now and what it was before the last step.
struct Blend {
  float now = 1;
  float before = 0;

  [[nodiscard]] GRADWIRE_HD bool changes() const { return now != 1 || before != 0; }

  /// The result stays under the size at which the encoder would refuse it.
  [[nodiscard]] GRADWIRE_HD float of(float value_now, float value_before) const {
    return native::clamped((now * value_now) + (before * value_before), native::max_step_size);
  }
};

template <class T>
GRADWIRE_HD void swap_values(T& one, T& other) {
  const T kept = one;
  one = other;
  other = kept;
}

/// What became of one tensor's last result.
struct ResultUse {
  enum class Stage : std::uint8_t { no_step, finite, not_finite };

  /// The usual factor falls by at most this share in a step, so a spike hardly moves it.
  static constexpr float slowest_fall = 0.9F;
  /// A usual factor this small is taken for the inverse of a loss scale that the Sharer was not given.
  static constexpr float loss_scale_factor = 0.125F;

  float usual = 0;         ///< The factor at which the residual counts. It is 0 until one is known.
  float usual_before = 0;  ///< What `usual` was when the last step began.
  float factor = 0;        ///< The argument of Sharer::applied, if `reported`.
  bool reported = false;
  bool pending = false;  ///< The factor has yet to be blended in.
  Stage stage = Stage::no_step;
  /// The residual and its saved copy have changed places. So a later factor can take the undoing back.
  bool undone = false;
  bool repeats_overflow = false;  ///< The step's gradients hold the results of one that was not finite.
  /// The residual equals its saved copy, and no step or factor changes it, or the factor at which it counts.
  bool rests = false;
  Blend done{};  ///< All that has been blended in since the last step.

  // The next pass over the residual does these three things, in this order.
  bool swaps = false;
  Blend next{};
  bool saves = false;

  GRADWIRE_HD void report(float value) {
    factor = value;
    reported = true;
    pending = true;
  }

  /// Has the next pass blend in a pending factor, in place of any earlier one for the same step.
  GRADWIRE_HD void settle() {
    swaps = false;
    next = {};
    saves = false;
    if (!pending || stage != Stage::finite) return;
    pending = false;
    usual = usual_before;
    swaps = undone != (factor == 0);
    undone = factor == 0;
    if (undone) return;
    Blend wanted;
    if (!rests && native::is_step_size(factor)) {
      const float last = usual_before > 0 ? usual_before : factor;
      usual = std::fmax(factor, slowest_fall * last);
      wanted = {factor / usual, (last - factor) / usual};
    }
    next.now = wanted.now / done.now;
    next.before = wanted.before - (next.now * done.before);
    done = wanted;
  }

  /// Settles, and has the next pass save what the coming step may be undone to.
  GRADWIRE_HD void begin_step() {
    settle();
    if (stage == Stage::finite && !reported && usual == 0) usual = 1;
    const bool carried = reported && factor < 0;
    saves = !carried || stage != Stage::finite;
    repeats_overflow = carried && stage == Stage::not_finite;
  }

  /// After begin_step, if the step leaves the residual alone. The rest begins once the copy is saved, since a
  /// carried result may yet be discarded with what it delivered. After that only an undone step is saved
  /// anew.
  GRADWIRE_HD void rest() {
    if (rests && !undone) saves = false;
    rests = rests || saves;
  }

  /// Has the next pass undo the step if it was not finite. A loss scale is halved after such a step, and the
  /// residual with it. A wrong guess loses nothing, since the usual factor doubles.
  GRADWIRE_HD void end_step(bool finite, bool knows_loss_scale) {
    const bool backs_off = !finite && !knows_loss_scale && !repeats_overflow && !rests && usual > 0 &&
                           usual <= loss_scale_factor;
    const float now_usual = backs_off ? 2 * usual : usual;
    *this = {.usual = now_usual,
             .usual_before = now_usual,
             .stage = finite ? Stage::finite : Stage::not_finite,
             .undone = !finite,
             .rests = rests,
             .swaps = !finite,
             .next = {.now = backs_off ? 0.5F : 1.0F}};
  }

  [[nodiscard]] GRADWIRE_HD bool has_work() const { return swaps || next.changes() || saves; }

  /// Does the next pass for one element.
  GRADWIRE_HD void apply(float& value, float& before) const {
    if (swaps) swap_values(value, before);
    if (next.changes()) value = next.of(value, before);
    if (saves) before = value;
  }
};

/// Makes the magnitudes that a segment's history remembers fit its blended residual.
GRADWIRE_HD void blend_history(native::SegmentHistory& history, const native::SegmentHistory& before,
                               Blend blend) {
  const Blend sizes{blend.now, std::fabs(blend.before)};
  const auto blend_bits = [&](native::Word& bits, native::Word bits_before) {
    bits = bits_of(sizes.of(float_of(bits), float_of(bits_before)));
  };
  blend_bits(history.measured.largest_residual_bits, before.measured.largest_residual_bits);
  blend_bits(history.measured.largest_gradient_bits, before.measured.largest_gradient_bits);
  history.estimates.peak = sizes.of(history.estimates.peak, before.estimates.peak);
}

/// The one total that goes back when a step is undone for all tensors.
struct SavedTotals {
  double dropped_squares = 0;
  bool undone = false;
};

/// Notes the arguments of Sharer::applied.
struct ReportFactors {
  static constexpr int sweeps = 1;
  int count;
  ResultUse* uses;
  const float* factors;  ///< If it is null, all tensors get `value`.
  bool one_each;
  float value;

  GRADWIRE_HD void operator()(int /*sweep*/, int index) const {
    uses[index].report(factors == nullptr ? value : factors[one_each ? index : 0]);
  }
};

/// Chooses the weights of the next pass over the residuals, and does to the segment histories what that pass
/// will do.
struct ChooseBlends {
  enum class Moment : std::uint8_t { before_step, after_step, after_failure, between_steps };

  static constexpr int sweeps = 2;
  int count;  ///< The number of tensors.
  Moment moment;
  bool knows_loss_scale;
  bool resting;  ///< The step that begins, or else the last one, leaves the residuals alone.
  ResultUse* uses;
  ResultUse* uses_before;  ///< They get what became of the last step when the next begins.
  const int* history_starts;
  native::SegmentHistory* histories;
  native::SegmentHistory* histories_before;
  const StepStatus* status;
  native::Totals* totals;
  SavedTotals* saved_totals;

  GRADWIRE_HD void operator()(int sweep, int index) const {
    if (sweep == 0) choose(index);
    if (sweep == 1 && index == 0) follow_with_totals();
  }

 private:
  GRADWIRE_HD void choose(int tensor) const {
    ResultUse& use = uses[tensor];
    use.rests = use.rests && resting;
    if (moment == Moment::before_step) {
      use.begin_step();
      uses_before[tensor] = use;
    }
    if (moment == Moment::after_step) use.end_step(status->step_not_finite == 0, knows_loss_scale);
    if (moment == Moment::after_failure) use.end_step(false, true);
    if (moment == Moment::between_steps) use.settle();
    for (int history = history_starts[tensor]; history < history_starts[tensor + 1]; ++history) {
      if (use.swaps) swap_values(histories[history], histories_before[history]);
      if (use.next.changes()) blend_history(histories[history], histories_before[history], use.next);
      if (use.saves) histories_before[history] = histories[history];
    }
    if (moment == Moment::before_step && resting) use.rest();
  }

  GRADWIRE_HD void follow_with_totals() const {
    int undone = 0;
    while (undone < count && uses[undone].undone) ++undone;
    if (saved_totals->undone != (undone == count))
      swap_values(totals->dropped_squares, saved_totals->dropped_squares);
    saved_totals->undone = undone == count;
    if (count > 0 && uses[0].saves) *saved_totals = {totals->dropped_squares};
  }
};

/// A part of one tensor's residual. It starts on a cache line, and may end in the padding of its last one.
struct BlendChunk {
  static constexpr int most_elements = 8192;

  std::int64_t first;
  int elements;  ///< A multiple of 4.
  int tensor;
};

/// Appends the chunks of a tensor that starts at element `first`.
inline void add_chunks(std::vector<BlendChunk>& chunks, std::int64_t first, std::int64_t elements,
                       std::size_t tensor) {
  for (const std::int64_t end = first + round_up(elements, 4); first < end;
       first += BlendChunk::most_elements) {
    chunks.push_back({first, static_cast<int>(std::min<std::int64_t>(end - first, BlendChunk::most_elements)),
                      static_cast<int>(tensor)});
  }
}

/// Does to an array, and to its saved copy, what ChooseBlends has chosen.
struct BlendOp {
  const BlendChunk* chunks;
  std::int64_t count;
  const ResultUse* uses;
  float* values;
  float* before;
  bool only_copies = false;  ///< The values are not in a gradient's units, so no factor changes them.

  [[nodiscard]] GRADWIRE_HD ResultUse use_of(const BlendChunk& chunk) const {
    ResultUse use = uses[chunk.tensor];
    if (only_copies) use.next = {};
    return use;
  }
};

}  // namespace gradwire
