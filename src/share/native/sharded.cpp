#include <utility>

#include "share/native/exchanger.hpp"

namespace gradwire {
namespace {

std::vector<ViewRange> ranges_of(const std::vector<OwnerShards>& by_owner, int left_out = -1) {
  std::vector<ViewRange> ranges;
  for (int owner = 0; std::cmp_less(owner, by_owner.size()); ++owner) {
    if (owner == left_out) continue;
    ranges.insert(ranges.end(), by_owner[owner].ranges.begin(), by_owner[owner].ranges.end());
  }
  return ranges;
}

/// The first leg: each owner gets the sum of its shards over all ranks, with its own gradient unrounded.
class SumAtOwners {
 public:
  SumAtOwners(const ExchangeContext& context, const std::vector<OwnerShards>& by_owner, double bits)
      : context_(context),
        own_(by_owner[context.plan.across.me].ranges),
        foreign_(ranges_of(by_owner, context.plan.across.me)),
        leg_(context, CodedLeg::Pattern::to_owners, by_owner, bits),
        sums_(
            Buffer::zeros(context.device(), DType::float32, by_owner[context.plan.across.me].flat_elements)),
        inputs_(foreign_.size()) {
    for (const ViewRange& range : own_) sum_views_.push_back(sums_.view().slice(range.flat, range.elements));
  }

  void run(std::span<const View> gradients, Stream stream) {
    for (std::size_t index = 0; index < foreign_.size(); ++index)
      inputs_[index] = foreign_[index].in(gradients);
    leg_.run(inputs_, sum_views_, 1, stream);
    launch_op(context_.device(), AddOwn{context_.store.status(), sums()}, own_, gradients, stream);
  }

  [[nodiscard]] const std::vector<ViewRange>& own() const { return own_; }
  [[nodiscard]] float* sums() const { return sums_.view().as<float>(); }
  [[nodiscard]] const std::vector<View>& sum_views() const { return sum_views_; }

 private:
  const ExchangeContext& context_;
  std::vector<ViewRange> own_;
  std::vector<ViewRange> foreign_;
  CodedLeg leg_;
  Buffer sums_;
  std::vector<ConstView> inputs_;
  std::vector<View> sum_views_;
};

class ReduceScatter final : public Exchanger {
 public:
  ReduceScatter(const ExchangeContext& context, const std::vector<OwnerShards>& by_owner)
      : context_(context), first_leg_(context, by_owner, context.terms.bits) {}

  void run(std::span<const View> gradients, Stream stream) override {
    const NativeStore& store = context_.store;
    // This rank's own shards are never encoded, and only this leg's headers can tell peers of a NaN in them.
    launch_op(context_.device(), Scan{store.status()}, first_leg_.own(), gradients, stream);
    first_leg_.run(gradients, stream);
    context_.timer.time(Phase::decode, stream, [&] {
      launch_op(context_.device(), context_.residuals.finish_shard(context_.mean_weight(), first_leg_.sums()),
                first_leg_.own(), gradients, stream);
    });
  }

 private:
  const ExchangeContext& context_;
  SumAtOwners first_leg_;
};

/// An owner encodes its sums with its own residual, which thus takes the error of the second rounding.
class Sharded final : public Exchanger {
 public:
  Sharded(const ExchangeContext& context, const std::vector<OwnerShards>& by_owner,
          const std::vector<OwnerShards>& summed, LegBits bits)
      : mean_weight_(context.mean_weight()),
        first_leg_(context, by_owner, bits.out),
        second_leg_(context, CodedLeg::Pattern::from_owners, summed, bits.back),
        ranges_(ranges_of(summed)),
        sums_(first_leg_.sum_views().begin(), first_leg_.sum_views().end()),
        results_(ranges_.size()) {}

  void run(std::span<const View> gradients, Stream stream) override {
    for (std::size_t index = 0; index < ranges_.size(); ++index)
      results_[index] = ranges_[index].in(gradients);
    first_leg_.run(gradients, stream);
    second_leg_.run(sums_, results_, mean_weight_, stream);
  }

 private:
  float mean_weight_;
  SumAtOwners first_leg_;
  CodedLeg second_leg_;
  std::vector<ViewRange> ranges_;
  std::vector<ConstView> sums_;
  std::vector<View> results_;
};

}  // namespace

std::unique_ptr<Exchanger> make_sharded(const ExchangeContext& context) {
  const RankPlan& plan = context.plan;
  const int owners = plan.across.size();
  const std::vector<OwnerShards> by_owner = shards_by_owner(context, owners, plan.node.size());
  if (plan.route.exchange == Exchange::reduce_scatter)
    return std::make_unique<ReduceScatter>(context, by_owner);
  return std::make_unique<Sharded>(
      context, by_owner, shards_by_owner(context, owners, context.transport().ranks()),
      leg_bits(Exchange::sharded, context.terms.coded, plan.shards, owners, context.terms.bits));
}

}  // namespace gradwire
