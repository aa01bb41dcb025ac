#pragma once

#include "share/budget/timing.hpp"
#include "share/residual_store.hpp"

namespace gradwire::budget {

/// What one group's Budgeter leaves to that of the next.
struct Handover {
  struct Common {
    double wanted = 0;  ///< For the tensors without their own: a number, dense_bits or auto_bits.
    double chosen = 0;  ///< What auto_bits has settled on, or 0.
    Chooser::Link link;
    std::int64_t next_needs = 0;
  };

  Common common;
  std::vector<double> own;  ///< See Request.
  std::vector<double> needs;
};

/// Keeps a Sharer's budget, and changes it: on request, by the link's speed, and by the tensors' needs. All
/// ranks make the same calls, and so hold the same state.
class Budgeter {
 public:
  /// All arguments must outlive it.
  Budgeter(const RankPlan& plan, std::span<const TensorSpec> tensors, const SharerOptions& options,
           ResidualStore& store, const PhaseTimer& timer);

  [[nodiscard]] const Allotment& allotment() const { return allotment_; }
  [[nodiscard]] const Budget& budget() const { return budget_; }

  /// Local. Throws unless `set` would take these arguments. No tensors stand for all.
  void check(double bits, std::span<const std::size_t> tensors) const;
  /// Collective. The store must be settled, and its work done.
  void set(double bits, std::span<const std::size_t> tensors, Stream stream);

  /// Collective over `shards`. See Sharer::choose_with.
  void choose_with(std::shared_ptr<Transport> shards);

  /// A CUDA graph holds the exchangers, so nothing may change until `set` or `resume`.
  void hold();
  /// The residuals have been added to, and must drain again.
  void wake();

  [[nodiscard]] bool review_is_due() const { return choice_is_due() || needs_are_due(); }
  /// Collective. The store must be settled, and its work done.
  void review(Stream stream);
  /// After a review. Whether `holds` is true for any of the Sharers that took part in it.
  [[nodiscard]] bool on_any_shard(bool holds) const;
  /// Has `auto` do without its present budget, if it has tried another. Tells whether it has.
  [[nodiscard]] bool give_up_choice();

  // These mark a step on the caller's stream. One that fails never reaches the last.
  void first_gradients(Stream stream);
  void last_gradients(Stream stream) const;
  void early_results(Stream stream) const;  ///< More gradients follow, and last_gradients comes again.
  void results(Stream stream);

  void save(Snapshot& snapshot) const;
  /// Collective.
  void resume(const Snapshot& loaded, bool exact);

  // Both are local. A plan that has no use for a budget still passes it on.
  [[nodiscard]] Handover hand_over() const;
  void take_over(const Handover& handover);

 private:
  [[nodiscard]] bool is_fixed() const { return plan_.division.shards.empty(); }
  [[nodiscard]] bool choice_is_due() const { return !held_ && chooser_ && steps_to_choice_ <= 0; }
  [[nodiscard]] bool needs_are_due() const { return !held_ && moves_bits_ && steps_to_needs_ <= 0; }
  [[nodiscard]] bool is_timed() const { return !held_ && chooser_ && steps_to_choice_ <= StepClock::steps; }
  [[nodiscard]] bool can_adopt(const Snapshot& loaded) const;

  [[nodiscard]] double most_of_shards(double own) const;

  void set_for_all(double bits);
  void set_common(double bits);
  void review_needs(Stream stream);
  void review_choice(Stream stream);
  void schedule_choice();
  /// Brings the allotment, and what `budget` tells, up to date.
  void update();

  const RankPlan& plan_;
  std::span<const TensorSpec> tensors_;
  const SharerOptions& options_;
  ResidualStore& store_;
  StepClock clock_;
  Request request_;
  Allotment allotment_;
  Budget budget_;
  std::optional<Chooser> chooser_;     ///< It exists while the budget is automatic.
  Handover::Common asked_;             ///< Its choice and link serve only while there is no Chooser to ask.
  std::shared_ptr<Transport> shards_;  ///< It leads to the Sharers that choose alike, if there are any.
  bool reviewed_choice_ = false;       ///< In the last review.
  bool held_ = false;
  bool moves_bits_ = false;
  std::int64_t dense_steps_ = 0;  ///< In a row with all tensors dense, up to those that drain the residuals.
  int steps_to_choice_ = 0;
  std::int64_t next_needs_;  ///< The SlotUse::steps at which the needs are next reviewed.
  /// The steps that must pass before that can be reached. The host cannot know how many were undone.
  std::int64_t steps_to_needs_;
};

}  // namespace gradwire::budget
