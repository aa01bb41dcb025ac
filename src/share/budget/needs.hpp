#pragma once

// How many bits a tensor has a use for. It follows from the segments' histories, which checkpoints hold and
// rollback undoes, and never from a clock.

#include "encode/segment_history.hpp"
#include "share/plan/allotment.hpp"
#include "share/plan/rank_plan.hpp"

namespace gradwire::budget {

/// What the last step asked of a tensor's slots. Each figure is the largest of its segments, and 0 where none
/// had a gradient.
struct SlotUse {
  float fill = 0;          ///< The words that it wanted to send, over its room.
  float density = 0;       ///< The share of its gradient that was not zero.
  native::Word steps = 0;  ///< How many steps it has rounded, without those that were undone.
};

/// Collective. The use of each tensor, over all ranks.
[[nodiscard]] std::vector<SlotUse> gather_slot_use(const RankPlan& plan, const Allotment& allotment,
                                                   std::span<const native::SegmentHistory> histories);

/// The tensor's next entry in Request::needs, if it had `need` and was sent at `bits`.
[[nodiscard]] double next_need(double need, double bits, const SlotUse& use);

}  // namespace gradwire::budget
