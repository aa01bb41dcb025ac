#include "share/budget/budgeter.hpp"

#include <algorithm>
#include <array>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "encode/format.hpp"
#include "share/budget/needs.hpp"
#include "share/plan/handshake.hpp"

namespace gradwire::budget {
namespace {

/// One dense step empties the residuals, but clipping or undoing it puts some back.
constexpr int draining_steps = 4;
/// The first steps load kernels, and DDP makes its buckets anew in them.
constexpr int warm_up_steps = 2;
constexpr int steps_between_looks = 64;
constexpr int steps_to_second_look = 16;
/// The needs are reviewed after these numbers of steps, and then whenever that has doubled or grown by the
/// most. The first review is early because Adam remembers the noise of the first steps for a whole fine-tune.
constexpr std::int64_t first_needs = 1;
constexpr std::int64_t second_needs = 8;
constexpr std::int64_t most_steps_between_needs = 128;

}  // namespace

Budgeter::Budgeter(const RankPlan& plan, std::span<const TensorSpec> tensors, const SharerOptions& options,
                   ResidualStore& store, const PhaseTimer& timer)
    : plan_(plan),
      tensors_(tensors),
      options_(options),
      store_(store),
      clock_(plan.transport->device(), timer),
      request_(options, tensors.size()),
      next_needs_(first_needs),
      steps_to_needs_(first_needs) {
  set_for_all(options.bits);
  update();
}

void Budgeter::check(double bits, std::span<const std::size_t> tensors) const {
  constexpr auto invalid = ErrorCode::invalid_argument;
  if (options_.nd4j) fail(invalid, "the nd4j codec has no budget");
  if (bits == auto_bits && !tensors.empty()) fail(invalid, "bits can be auto only for all tensors");
  if (const std::string why = why_no_budget(bits, options_); !why.empty()) fail(invalid, why);
}

void Budgeter::set(double bits, std::span<const std::size_t> tensors, Stream stream) {
  std::vector<double> named(tensors_.size());
  for (const std::size_t tensor : tensors) named[tensor] = bits;
  require_same_budget(*plan_.transport, bits, named);
  // The slots' fill holds for the old budget, so a review that is due cannot wait for the next step.
  if (request_.rebalances && allotment_.route.exchange != Exchange::dense && steps_to_needs_ <= 0)
    review_needs(stream);
  held_ = false;
  if (tensors.empty()) set_for_all(bits);
  for (const std::size_t tensor : tensors) request_.own[tensor] = bits;
  // What was measured so far was for other traffic.
  if (chooser_) set_common(auto_bits);
  update();
}

void Budgeter::set_for_all(double bits) {
  std::ranges::fill(request_.own, 0);
  set_common(bits);
}

void Budgeter::set_common(double bits) {
  chooser_.reset();
  asked_ = {.wanted = bits};
  if (is_fixed()) return;
  if (bits == auto_bits) {
    chooser_.emplace(options_.least_bits, options_.exchange != Exchange::reduce_scatter, options_.slack);
    steps_to_choice_ = warm_up_steps + StepClock::steps;
  } else {
    request_.bits = bits;
  }
}

void Budgeter::choose_with(std::shared_ptr<Transport> shards) {
  using Settings = std::array<double, 4>;
  struct Member {
    std::int64_t is_fixed;
    Settings settings;
  };
  const Settings settings{options_.least_bits, options_.slack, budget_.automatic ? 1.0 : 0.0,
                          static_cast<double>(steps_to_choice_)};
  shards_.reset();
  const std::vector<Member> members = comm::gather_records(*shards, Member{is_fixed() ? 1 : 0, settings});
  // A Sharer that never rounds has no reviews, in which the others would wait for it.
  if (std::ranges::count(members, 1, &Member::is_fixed) > 0) return;
  if (std::ranges::count(members, settings, &Member::settings) != std::ssize(members)) {
    fail(ErrorCode::mismatch, "Sharers that choose alike need the same bits, least_bits, slack and steps");
  }
  shards_ = std::move(shards);
}

double Budgeter::most_of_shards(double own) const {
  return shards_ ? std::ranges::max(comm::gather_records(*shards_, own)) : own;
}

bool Budgeter::on_any_shard(bool holds) const {
  return reviewed_choice_ ? most_of_shards(holds ? 1 : 0) > 0 : holds;
}

void Budgeter::hold() {
  if (std::exchange(held_, true) || is_fixed()) return;
  if (chooser_ && chooser_->measuring()) {
    chooser_->keep(chooser_->bits(), {}, "since a CUDA graph was captured before the choice was made");
  }
  wake();
  update();
}

void Budgeter::wake() {
  dense_steps_ = 0;
  budget_.resting = plan_.route.exchange == Exchange::dense;
}

void Budgeter::review(Stream stream) {
  if (needs_are_due()) review_needs(stream);
  reviewed_choice_ = choice_is_due();
  if (reviewed_choice_) review_choice(stream);
  update();
}

bool Budgeter::give_up_choice() {
  if (!chooser_ || !chooser_->give_up()) return false;
  schedule_choice();
  update();
  return true;
}

void Budgeter::review_needs(Stream stream) {
  const std::vector<SlotUse> uses = gather_slot_use(plan_, allotment_, store_.histories(stream));
  const std::int64_t steps = std::ranges::max(uses, {}, &SlotUse::steps).steps;
  if (steps >= next_needs_) {
    for (std::size_t index = 0; moves_bits_ && index < uses.size(); ++index) {
      if (request_.own[index] > 0) continue;
      request_.needs[index] = next_need(request_.needs[index], allotment_.tensor_bits[index], uses[index]);
    }
    next_needs_ = std::max(steps + std::min(steps, most_steps_between_needs), second_needs);
  }
  steps_to_needs_ = next_needs_ - steps;
}

void Budgeter::review_choice(Stream stream) {
  Transport& transport = *plan_.transport;
  const auto bytes_at = [&](double bits) {
    Request request = request_;
    request.bits = bits;
    return most_of_shards(static_cast<double>(allot(plan_, tensors_, request).route.bytes_sent));
  };
  const auto seconds_per_byte = [&] {
    std::int64_t bytes = 0;
    for (const TensorSpec& tensor : tensors_) bytes += tensor.elements * std::int64_t(size_of(tensor.dtype));
    return most_of_shards(measure_link(transport, bytes));
  };
  std::vector<StepTiming> steps = clock_.read(transport, stream);
  if (shards_) steps = one_of_each_step(*shards_, steps, std::greater{});
  chooser_->observe(std::move(steps), {bytes_at, seconds_per_byte});
  schedule_choice();
}

void Budgeter::schedule_choice() {
  if (chooser_->measuring()) {
    steps_to_choice_ = StepClock::steps + (chooser_->bits() == dense_bits ? draining_steps : 0);
  } else {
    steps_to_choice_ = chooser_->doubts() ? steps_to_second_look : steps_between_looks;
  }
}

void Budgeter::first_gradients(Stream stream) {
  // It changes only here, so that after a step it tells whether that step's results hold any residual.
  budget_.resting = budget_.resting || dense_steps_ >= draining_steps;
  store_.rest(budget_.resting && !is_fixed());
  if (is_timed()) clock_.first_gradients(stream);
}

void Budgeter::last_gradients(Stream stream) const {
  if (is_timed()) clock_.last_gradients(stream);
}

void Budgeter::early_results(Stream stream) const {
  if (is_timed()) clock_.early_results(stream);
}

void Budgeter::results(Stream stream) {
  if (held_ || is_fixed()) return;
  if (is_timed()) clock_.results(StepClock::steps - steps_to_choice_, stream);
  if (chooser_) --steps_to_choice_;
  --steps_to_needs_;
  if (allotment_.route.exchange == Exchange::dense && !budget_.resting) ++dense_steps_;
}

void Budgeter::update() {
  if (chooser_) request_.bits = chooser_->bits();
  allotment_ = allot(plan_, tensors_, request_);
  if (allotment_.route.exchange != Exchange::dense) dense_steps_ = 0;
  int sharing = 0;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    sharing += request_.own[index] == 0 && tensors_[index].elements > native::max_raw_elements ? 1 : 0;
  }
  moves_bits_ =
      request_.rebalances && !is_fixed() && request_.bits != dense_bits && sharing > 1 && plan_.ranks > 1;
  const bool never_rounds = plan_.route.exchange == Exchange::dense;
  budget_ = {.bits = never_rounds ? dense_bits : request_.bits,
             .automatic = chooser_.has_value(),
             .measuring = chooser_ && chooser_->measuring(),
             .resting = never_rounds || dense_steps_ >= draining_steps,
             .reason = chooser_ ? chooser_->reason() : "",
             .tensors = allotment_.tensor_bits};
}

void Budgeter::save(Snapshot& snapshot) const {
  if (is_fixed()) return;
  const Chooser::Link link = chooser_ ? chooser_->link() : Chooser::Link{};
  snapshot.budget = {.first_bits = options_.bits,
                     .bits = request_.bits,
                     .automatic = budget_.automatic ? 1 : 0,
                     .measuring = budget_.measuring ? 1 : 0,
                     .seconds_per_byte = link.seconds_per_byte,
                     .link_seconds = link.step_seconds,
                     .dense_steps = dense_steps_,
                     .next_review = next_needs_};
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    snapshot.tensors[index].own_bits = request_.own[index];
    snapshot.tensors[index].need = request_.needs[index];
  }
}

/// A checkpoint's budgets serve if its job began as this one did, and if these options allow them all.
bool Budgeter::can_adopt(const Snapshot& loaded) const {
  if (!loaded.budget || loaded.budget->first_bits != options_.bits) return false;
  const auto allowed = [&](double bits) { return why_no_budget(bits, options_).empty(); };
  return allowed(loaded.budget->automatic != 0 ? auto_bits : loaded.budget->bits) &&
         std::ranges::all_of(loaded.tensors, [&](const TensorSnapshot& tensor) {
           return tensor.own_bits == 0 || allowed(tensor.own_bits);
         });
}

void Budgeter::resume(const Snapshot& loaded, bool exact) {
  if (is_fixed()) return;
  held_ = false;
  dense_steps_ = 0;
  next_needs_ = first_needs;
  steps_to_needs_ = 0;
  std::ranges::fill(request_.needs, 0);
  if (can_adopt(loaded)) {
    const SavedBudget& saved = *loaded.budget;
    set_common(saved.automatic != 0 ? auto_bits : saved.bits);
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      request_.own[index] = loaded.tensors[index].own_bits;
      if (exact) request_.needs[index] = loaded.tensors[index].need;
    }
    if (exact) {
      dense_steps_ = saved.dense_steps;
      next_needs_ = saved.next_review;
    }
    // Other ranks or another exchange have another link.
    if (exact && chooser_ && saved.measuring == 0 && chooser_->allows(saved.bits)) {
      chooser_->keep(saved.bits, {saved.seconds_per_byte, saved.link_seconds}, "as in the checkpoint");
      schedule_choice();
    }
  } else if (chooser_) {
    set_common(auto_bits);
  }
  update();
  require_same_budget(*plan_.transport, budget_.measuring ? auto_bits : budget_.bits, budget_.tensors);
}

Handover Budgeter::hand_over() const {
  Handover handover{asked_, request_.own, request_.needs};
  handover.common.next_needs = next_needs_;
  if (chooser_) {
    handover.common.chosen = chooser_->measuring() ? 0 : chooser_->bits();
    handover.common.link = chooser_->link();
  }
  return handover;
}

void Budgeter::take_over(const Handover& handover) {
  set_common(handover.common.wanted);
  asked_ = handover.common;
  request_.own = handover.own;
  request_.needs = handover.needs;
  // The reviews go by the segments' counts of steps, which may have started again.
  steps_to_needs_ = next_needs_ = std::min(asked_.next_needs, second_needs);
  if (chooser_ && asked_.chosen > 0) {
    chooser_->keep(asked_.chosen, asked_.link, "as before the ranks changed");
    schedule_choice();
  }
  update();
}

}  // namespace gradwire::budget
