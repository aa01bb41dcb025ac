#pragma once

// The Sharer has three parts, each with a lifetime of its own. A ResidualStore lasts the run, a RankPlan as
// long as one group of ranks, and an Exchanger serves one bucket at one budget.

#include <memory>
#include <variant>

#include "encode/segment_history.hpp"
#include "share/checkpoint/checkpoint.hpp"
#include "share/phase_timer.hpp"
#include "share/plan/allotment.hpp"
#include "share/plan/rank_plan.hpp"

namespace gradwire {

/// Averages one bucket. It holds only messages and sums, so a new one can take its place between steps.
class Exchanger {
 public:
  Exchanger() = default;
  Exchanger(const Exchanger&) = delete;
  Exchanger& operator=(const Exchanger&) = delete;
  virtual ~Exchanger() = default;

  /// Collective, in place, in stream order. It allocates nothing, and checks no arguments.
  virtual void run(std::span<const View> gradients, Stream stream) = 0;
};

/// What all exchangers share for as long as a budget lasts.
struct Terms : Allotment {
  /// Dense gradients are summed in pieces of at most so many elements.
  static constexpr std::int64_t dense_piece = std::int64_t{1} << 24;

  Buffer staging;  ///< The bytes of one piece, for gradients that do not lie end to end.
};

/// The argument of Sharer::applied.
using Factors = std::variant<float, ConstView>;

/// The last step that a rank began, as ResidualStore::close_step finds it.
struct LastStep {
  std::int64_t number = 0;  ///< It counts from 1.
  bool is_open = false;     ///< It has failed, or its results were discarded.
  bool can_undo = true;     ///< If it is open, the residuals are those from before it.
  bool can_redo = true;     ///< If it is open, `reapply` gives the residuals from after it.
  /// The arguments of Sharer::applied for each tensor in this step, or in the one before if this is open.
  std::vector<float> factors;
};

/// What the stores of all ranks hold alike.
struct CommonState {
  std::vector<float> usual_factors;
  std::vector<native::Word> shaping;  ///< Empty is a fresh start.
};

/// All that a rank keeps from step to step under one codec. Tensors go by their indices.
class ResidualStore : public checkpoint::Target {
 public:
  /// Local. Prepares for steps under `plan`, which must live until the next call. The residuals stay where
  /// they are. What has been learned about step sizes may start afresh, and older exchangers must not run.
  virtual void follow(const RankPlan& plan) = 0;

  /// Local. The exchanger may outlive the store, the plan, the terms and the timer, but must not run then.
  [[nodiscard]] virtual std::unique_ptr<Exchanger> make_exchanger(std::span<const std::size_t> tensors,
                                                                  const Terms& terms, PhaseTimer& timer) = 0;

  /// Between steps. Whether the coming steps, in which all tensors are dense, leave the residuals alone.
  virtual void rest(bool /*rests*/) {}

  // These three enclose the buckets of a step, in stream order. A step whose transport fails is abandoned.
  virtual void begin_step(Stream /*stream*/) {}
  virtual void end_step(Stream /*stream*/) {}
  virtual void abandon_step(Stream /*stream*/) {}

  // These three do the Sharer's calls of the same names, or throw if the codec or the options rule them out.
  virtual void applied(Factors factors, Stream stream) = 0;
  virtual void roll_back(Stream stream) = 0;
  virtual void give_back(std::size_t tensor, ConstView result, Stream stream) = 0;
  /// In stream order. Brings the residuals up to date with the last call of applied.
  virtual void settle(Stream /*stream*/) {}

  /// Throws, once and without a wait, what a finished step found wrong with its messages.
  virtual void check() = 0;
  [[nodiscard]] virtual ConstView residual(std::size_t tensor, Stream stream) = 0;
  [[nodiscard]] virtual ConstView dropped(std::size_t tensor) = 0;

  // The rest wait for the stream.
  /// Fills in this rank's own number of steps, and what the codec knows.
  virtual void report(SharerStats& stats, Stream stream) = 0;
  /// The group's count, which messages carry.
  [[nodiscard]] virtual std::int64_t steps(Stream stream) = 0;
  [[nodiscard]] virtual std::vector<float> usual_factors(Stream stream) = 0;
  [[nodiscard]] virtual std::vector<native::SegmentHistory> histories(Stream /*stream*/) { return {}; }
  /// Only for a shaped route, which has these budgets.
  [[nodiscard]] virtual Health health(std::span<const double> /*tensor_bits*/, Stream /*stream*/) {
    return {};
  }
  /// The caller fills in the snapshot's arrangement.
  [[nodiscard]] virtual Snapshot snapshot(Stream stream) = 0;
  /// Takes over the histories of a snapshot that a checkpoint was loaded into.
  virtual void resume(const Snapshot& loaded, Stream stream) = 0;

  // A change of group calls these, in this order.
  /// Undoes the last step if it has `failed`, and all results of it that were carried into the next.
  [[nodiscard]] virtual LastStep close_step(bool failed, Stream stream) = 0;
  [[nodiscard]] virtual CommonState common_state(Stream /*stream*/) { return {}; }
  /// Like applied, also for a step that was abandoned after all of its messages had been made.
  virtual void reapply(std::span<const float> /*factors*/, Stream /*stream*/) {}
  /// Empties the residuals.
  virtual void forget(Stream stream) = 0;
  /// Takes over the usual factors and the count of steps. No earlier step can be undone afterwards.
  virtual void adopt(const CommonState& common, std::int64_t group_steps, Stream stream) = 0;
  /// Like follow, but takes over the shaping, and keeps what it knows of segments that stay the same.
  virtual void move_to(const RankPlan& plan, const CommonState& /*common*/, Stream /*stream*/) {
    follow(plan);
  }
};

// The tensors must outlive the store.
std::unique_ptr<ResidualStore> make_native_store(Device device, std::span<const TensorSpec> tensors,
                                                 const SharerOptions& options);
std::unique_ptr<ResidualStore> make_nd4j_store(Device device, std::span<const TensorSpec> tensors,
                                               const Nd4jOptions& nd4j, const SharerOptions& options);

}  // namespace gradwire
