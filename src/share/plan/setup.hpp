#pragma once

#include "share/plan/rank_plan.hpp"

namespace gradwire {

/// Collective. Checks the arguments, compares them between the ranks, and plans for this group.
[[nodiscard]] std::shared_ptr<const RankPlan> agree_on_plan(const std::shared_ptr<Transport>& transport,
                                                            std::span<const TensorSpec> tensors,
                                                            const SharerOptions& options);

}  // namespace gradwire
