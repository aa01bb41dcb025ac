// Moves a Sharer to another group of ranks. docs/design.md gives the reasons.

#include <tuple>

#include "share/plan/setup.hpp"
#include "share/sharer_impl.hpp"

namespace gradwire {
namespace {

/// What a rank tells its new peers about itself.
struct Position {
  StepId last;  ///< The last step that it began.
  StepId kept;  ///< The last step that its residuals have taken in: `last`, or else the one before.
  std::int64_t earlier_steps = 0;
  int ranks = 0;         ///< Of its last group.
  bool afresh = false;   ///< Its residuals are of no use.
  bool used = false;     ///< Some result of `kept` was used.
  bool can_undo = true;  ///< See LastStep.
  bool can_redo = true;
};

enum class Arrival : std::uint8_t { level, one_step_behind, fresh };

/// The rank that has come furthest. Of two histories that are equally long, that of more ranks wins.
int choose_source(std::span<const Position> all) {
  const auto claim = [&](const Position& one) {
    const auto agrees = [&](const Position& other) { return !other.afresh && other.kept == one.kept; };
    return std::tuple(!one.afresh, one.kept.number, one.kept.group != StepId::no_group,
                      std::ranges::count_if(all, agrees), one.ranks);
  };
  return static_cast<int>(std::ranges::max_element(all, {}, claim) - all.begin());
}

Arrival arrival_of(const Position& one, const Position& source) {
  if (one.afresh) return Arrival::fresh;
  if (one.kept == source.kept || (one.last == source.kept && !source.used)) return Arrival::level;
  return one.last == source.kept && one.can_redo ? Arrival::one_step_behind : Arrival::fresh;
}

/// Throws, on all ranks alike, if one of them would have to undo a step and cannot.
Regrouped judge(std::span<const Position> all, int own_rank) {
  Regrouped found{.source = choose_source(all)};
  const Position& source = all[found.source];
  found.steps = source.kept.number;
  found.lost = source.ranks;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const Arrival arrival = arrival_of(all[rank], source);
    if (arrival == Arrival::level && !all[rank].can_undo) {
      fail(ErrorCode::invalid_argument, "rank ", rank,
           " cannot undo its failed step, which takes rollback and the native codec; it can regroup afresh");
    }
    const bool behind = arrival != Arrival::level && rank != found.source;
    found.any_behind = found.any_behind || behind;
    if (arrival != Arrival::fresh) found.lost = std::max(found.lost - 1, 0);
    if (rank != own_rank) continue;
    found.behind = behind;
    found.fresh = arrival == Arrival::fresh;
  }
  return found;
}

/// All that the ranks of a group hold alike.
struct Heritage {
  std::vector<float> factors;  ///< Those with which the results of the last kept step were used.
  CommonState store;
  budget::Handover budget;

  /// Collective.
  void copy_from(Transport& transport, int source) {
    std::vector records{budget.common};
    comm::copy_from(transport, source, factors);
    comm::copy_from(transport, source, store.usual_factors);
    comm::copy_from(transport, source, store.shaping);
    comm::copy_from(transport, source, records);
    comm::copy_from(transport, source, budget.own);
    comm::copy_from(transport, source, budget.needs);
    budget.common = records.front();
  }
};

}  // namespace

struct Sharer::Impl::Regrouping {
  Impl& self;
  Stream stream;
  Heritage heritage{};

  /// Local. The old transport may have failed without anyone having asked it yet.
  void wait_for_old_steps() const {
    try {
      self.wait_for_buckets();
      self.confirm_steps(stream);
    } catch (const Error&) {
      if (!self.group_lost) throw;
      gradwire::synchronize(self.device, self.scheduler.stream());
      gradwire::synchronize(self.device, stream);
    }
  }

  /// Local. Undoes a step that has failed, in a way that can be taken back.
  Position take_stock(bool afresh) {
    const LastStep last = self.store->close_step(self.step_is_spoiled || self.unconfirmed_steps > 0, stream);
    const StepId kept = self.id_of(last.number - (last.is_open ? 1 : 0));
    heritage = {.factors = kept == self.inherited ? self.inherited_factors : last.factors,
                .store = self.store->common_state(stream),
                .budget = self.budgeter->hand_over()};
    return {.last = self.id_of(last.number),
            .kept = kept,
            .earlier_steps = self.earlier_steps,
            .ranks = self.transport().ranks(),
            // Any of the unconfirmed steps may have taken in garbage, and only the last can be undone.
            .afresh = afresh || self.unconfirmed_steps > 1,
            .used = std::ranges::any_of(heritage.factors, [](float factor) { return factor != 0; }),
            .can_undo = last.can_undo,
            .can_redo = last.can_redo};
  }

  /// Local. Makes this rank's state that of the source's peer, whether or not the rest succeeds.
  void catch_up(const Position& own, const Position& source, bool fresh, std::uint64_t new_group) {
    if (fresh) {
      self.store->forget(stream);
    } else if (own.last == source.kept) {
      self.store->reapply(heritage.factors, stream);
    }
    self.store->adopt(heritage.store, source.kept.number, stream);
    // If all begin afresh, no rank that is absent now may later take this for its own history.
    self.inherited = {source.afresh ? new_group : source.kept.group, source.kept.number};
    self.inherited_factors = heritage.factors;
    self.earlier_steps = source.earlier_steps;
    self.unconfirmed_steps = 0;
    self.step_is_spoiled = false;
  }

  /// Local.
  void follow(const std::shared_ptr<const RankPlan>& next) const {
    self.drop_exchangers();
    auto heir =
        std::make_unique<budget::Budgeter>(*next, self.tensors, self.options, *self.store, self.timer);
    heir->take_over(heritage.budget);
    self.timer.end_group(self.transport().ranks(), stream);
    self.store->move_to(*next, heritage.store, stream);
    self.budgeter = std::move(heir);
    self.route = self.budgeter->allotment().route;
    self.plan = next;
  }
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): the plan shares the transport.
Regrouped Sharer::regroup(std::shared_ptr<Transport> transport, const RegroupOptions& options,
                          Stream stream) {
  Impl& self = *impl_;
  self.require_between_steps("regroup");
  if (!transport) fail(ErrorCode::invalid_argument, "the transport is null");
  Impl::Regrouping change{self, stream};
  comm::succeed_or_fail_together(*transport, [&] {
    if (transport->device() != self.device) {
      fail(ErrorCode::invalid_argument, "the residuals are on ", name_of(self.device),
           ", but the new transport is on ", name_of(transport->device()));
    }
    change.wait_for_old_steps();
  });
  const std::shared_ptr<const RankPlan> plan = agree_on_plan(transport, self.tensors, self.options);

  self.group_lost = self.between_groups = true;
  Position own;
  comm::succeed_or_fail_together(*transport, [&] { own = change.take_stock(options.afresh); });
  const std::vector<Position> all = comm::gather_records(*transport, own);
  const Regrouped found = judge(all, transport->rank());
  change.heritage.copy_from(*transport, found.source);
  self.folders.regroup(*transport);
  comm::succeed_or_fail_together(*transport, [&] {
    change.catch_up(own, all[found.source], found.fresh, plan->group);
    change.follow(plan);
  });
  self.follow_budget();
  self.group_lost = self.between_groups = false;
  return found;
}

}  // namespace gradwire
