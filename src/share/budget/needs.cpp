#include "share/budget/needs.hpp"

#include <algorithm>

#include "comm/agreement.hpp"
#include "encode/layout.hpp"
#include "encode/sample.hpp"

namespace gradwire::budget {
namespace {

/// Only a tensor with a sparse gradient is cut. Another may leave room for a step, after an outlier.
constexpr float sparse_density = 0.5F;
/// A slot that is this full may have forced a coarser step size, so its fill tells nothing of the need.
constexpr float full = 0.8F;
/// A cut aims at a fill of a half, and is changed only once the fill leaves this range.
constexpr float low_fill = 0.3F;
constexpr float high_fill = 0.7F;
/// One step is thin evidence, so a review leaves at least this share of the bits.
constexpr double deepest_cut = 0.25;
constexpr double least_need = 1.0 / 16;

void raise(SlotUse& use, const SlotUse& other) {
  use = {std::max(use.fill, other.fill), std::max(use.density, other.density),
         std::max(use.steps, other.steps)};
}

SlotUse use_of(const native::Segment& segment, const native::SegmentHistory& history, bool is_side) {
  if (segment.raw() || history.measured.largest_gradient_bits == 0) return {.steps = history.steps};
  const int sampled = native::SampledGroups(segment, 0).count * native::group_elements;
  // Being above 0, even a tiny density says that there was a gradient.
  const auto found = static_cast<float>(std::max(history.sampled_gradients, 1U));
  return {static_cast<float>(history.measured.wanted_words) / static_cast<float>(segment.capacity),
          is_side ? 0 : found / static_cast<float>(sampled), history.steps};
}

}  // namespace

std::vector<SlotUse> gather_slot_use(const RankPlan& plan, const Allotment& allotment,
                                     std::span<const native::SegmentHistory> histories) {
  const Exchange across = plan.route.across_nodes;
  const LegBits legs = across == Exchange::gather ? LegBits{allotment.bits, allotment.bits}
                                                  : leg_bits(across, allotment.coded, plan.shards,
                                                             plan.across.size(), allotment.bits);
  std::vector<SlotUse> uses(allotment.tensor_bits.size());
  for (std::size_t index = 0; index < allotment.coded.size(); ++index) {
    const CodedTensor& part = allotment.coded[index];
    if (part.is_dense) continue;
    int history = plan.first_histories[index];
    for (const OwnedRange& shard : plan.shards[index]) {
      // A rank encodes its own shards only as their sums.
      const double bits = (shard.owner == plan.across.me ? legs.back : legs.out) * part.share;
      const std::vector<native::CodedRange> message{{.elements = shard.elements}};
      for (const native::Segment& segment : native::Layout({&message, 1}, bits, 0).segments) {
        raise(uses[index % uses.size()], use_of(segment, histories[history++], part.is_side));
      }
    }
  }
  const std::vector<SlotUse> all = comm::gather_records(*plan.transport, uses);
  for (std::size_t index = 0; index < all.size(); ++index) raise(uses[index % uses.size()], all[index]);
  return uses;
}

double next_need(double need, double bits, const SlotUse& use) {
  if (use.density == 0) return need;
  if (use.fill > full || use.density > sparse_density) return 0;
  const bool is_tight = use.fill > high_fill && need > 0;
  if (use.fill >= low_fill && !is_tight) return need;
  return std::clamp(bits * std::max(2.0 * use.fill, deepest_cut), least_need, max_bits);
}

}  // namespace gradwire::budget
