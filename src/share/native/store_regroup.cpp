// The NativeStore's calls that take it from one group of ranks to the next.

#include <cmath>

#include "share/native/store.hpp"

namespace gradwire {
namespace {

bool is_carried(const ResultUse& use) { return use.reported && use.factor < 0; }

/// A result that was carried into a later step is discarded with that step.
float factor_of(const ResultUse& use) {
  if (use.undone || is_carried(use)) return 0;
  return use.reported ? use.factor : NAN;
}

}  // namespace

LastStep NativeStore::close_step(bool failed, Stream stream) {
  static_cast<void>(native::take_fault(*faults()));  // A collective that was aborted leaves stale headers.
  LastStep last{.number = steps(stream) + (abandoned_ ? 1 : 0),
                .is_open = abandoned_ || failed,
                .factors = std::vector<float>(tensors_.size(), NAN)};
  if (!has_rollback_ || !has_step_) {
    last.can_undo = !last.is_open;
    return last;
  }
  std::vector<ResultUse> uses = fetch_records<ResultUse>(uses_, stream);
  for (ResultUse& use : uses) {
    if (failed || is_carried(use)) use.report(0);
  }
  settle_as(uses, stream);
  uses = fetch_records<ResultUse>(uses_, stream);
  last.is_open = std::ranges::all_of(uses, &ResultUse::undone);
  // After a bucket that is not finite, shaping does not bring the residual back to the gradient's units.
  last.can_redo = abandoned_ || uses.front().stage == ResultUse::Stage::finite;
  if (last.is_open) uses = fetch_records<ResultUse>(uses_before_, stream);
  std::ranges::transform(uses, last.factors.begin(), factor_of);
  return last;
}

void NativeStore::reapply(std::span<const float> factors, Stream stream) {
  if (!has_rollback_ || !has_step_) return;
  std::vector<ResultUse> uses = fetch_records<ResultUse>(uses_, stream);
  for (std::size_t tensor = 0; tensor < uses.size(); ++tensor) {
    if (abandoned_) uses[tensor].stage = ResultUse::Stage::finite;
    uses[tensor].report(factors[tensor]);
  }
  settle_as(uses, stream);
}

void NativeStore::settle_as(const std::vector<ResultUse>& uses, Stream stream) {
  store_records(uses, uses_, stream);
  blend(ChooseBlends::Moment::between_steps, stream);
}

void NativeStore::forget(Stream stream) {
  if (packed_) packed_->clear(stream);
  if (storage_.has_residuals()) {
    zero(view_of(storage_.memory().residuals, storage_.padded_elements(), device_), stream);
  }
  storage_.restore_histories(std::vector<native::SegmentHistory>(plan_->history_tiles.size()), stream);
}

CommonState NativeStore::common_state(Stream stream) {
  return {usual_factors(stream), shaping_ ? shaping_->all_words(stream) : std::vector<native::Word>{}};
}

void NativeStore::adopt(const CommonState& common, std::int64_t group_steps, Stream stream) {
  if (has_rollback_) {
    // A residual counts at its usual factor, so it changes inversely with that.
    const std::vector<float> own = usual_factors(stream);
    std::vector<ResultUse> uses(own.size());
    for (std::size_t tensor = 0; tensor < own.size(); ++tensor) {
      const float usual = common.usual_factors[tensor];
      uses[tensor] = {.usual = usual,
                      .next = {.now = usual > 0 && own[tensor] > 0 ? own[tensor] / usual : 1}};
    }
    store_records(uses, uses_, stream);
    blend_array(storage_.memory().dropped, dropped_before_, records_in<ResultUse>(uses_), stream);
    blend_residuals(records_in<ResultUse>(uses_), stream);
    store_records(std::vector<SavedTotals>(1), saved_totals_, stream);
  }
  foreign_steps_ += group_steps - steps(stream);
  const View count{&storage_.memory().totals->steps, sizeof(native::Counter), DType::uint8, device_};
  store_records(std::vector{static_cast<native::Counter>(group_steps)}, Buffer::borrowed(count), stream);
  has_step_ = abandoned_ = just_applied_ = resting_ = false;
}

void NativeStore::move_to(const RankPlan& plan, const CommonState& common, Stream stream) {
  const std::vector<native::SegmentHistory> old = histories(stream);
  std::vector<native::SegmentHistory> kept(plan.history_tiles.size());
  for (std::size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
    if (!plan.cuts_alike(*plan_, tensor)) continue;
    std::copy(old.begin() + plan_->history_starts[tensor], old.begin() + plan_->history_starts[tensor + 1],
              kept.begin() + plan.history_starts[tensor]);
  }
  follow(plan);
  storage_.restore_histories(kept, stream);
  if (shaping_) shaping_->restore_all(common.shaping, stream);
}

}  // namespace gradwire
