#include "share/native/exchanger.hpp"

namespace gradwire {
namespace {

/// Sums each stripe inside the node in float32, has another exchanger average it across nodes, and hands the
/// results around. Each stripe is laid out as a stamp, followed by its share of each tensor.
class TwoLevel final : public Exchanger {
 public:
  TwoLevel(const ExchangeContext& context, std::unique_ptr<Exchanger> across_nodes)
      : context_(context),
        node_(context.plan.node),
        stamp_(context.store.stamp(context.hash)),
        across_nodes_(std::move(across_nodes)),
        inward_(context, true),
        outward_(context, true) {
    std::vector<Shard> own(context.coded.size());
    for (int member = 0; member < node_.size(); ++member) {
      std::int64_t end = stripe_starts_.back() + float_alignment;
      for (std::size_t view = 0; view < context.coded.size(); ++view) {
        const std::size_t tensor = context.coded[view];
        const OwnedRange share = range_of(context.plan.stripes[tensor], member);
        const ViewRange range{view, share.first, share.elements, end,
                              context.residuals.start(tensor) + share.first};
        // Shaping and earlier plans leave residuals outside this rank's stripe. They go to its holder.
        const bool hands_over = member != node_.me;
        if (share.elements > 0) {
          ranges_.push_back(range);
          (hands_over ? with_residuals_ : without_residuals_).push_back(range);
        }
        if (member == node_.me) own[view] = {end, share.elements};
        end += aligned_floats(share.elements);
      }
      stripe_starts_.push_back(end);
    }
    flat_ = Buffer::zeros(context.device(), DType::float32, stripe_starts_.back());
    received_ = Buffer::zeros(context.device(), DType::float32, stripe(node_.me).size * (node_.size() - 1));
    for (const Shard& share : own) own_views_.push_back(flat_.view().slice(share.first, share.elements));

    flat_stamps_ = {context, node_, [&](int member) { return stripe(member); }};
    received_stamps_ = {context, node_, [&](int member) { return own_stripe_from(member); }};
    for (int member = 0; member < node_.size(); ++member) {
      if (member == node_.me) continue;
      inward_.add(node_.ranks[member], stripe(member), own_stripe_from(member));
      outward_.add(node_.ranks[member], stripe(node_.me), stripe(member));
    }
    inward_.reserve();
    outward_.reserve();
  }

  void run(std::span<const View> gradients, Stream stream) override {
    const Device device = context_.device();
    PhaseTimer& timer = context_.timer;
    StepStatus* status = context_.store.status();
    auto* flat = flat_.view().as<float>();
    timer.time(Phase::encode, stream, [&] {
      // Values from this size on count as not finite, so that a node's sum cannot overflow.
      const float limit = float_of(native::overflow_bits) / static_cast<float>(node_.size());
      launch_op(device, Flatten{status, bits_of(limit), 1, flat, nullptr}, without_residuals_, gradients,
                stream);
      launch_op(device, context_.residuals.flatten(1, flat, bits_of(limit)), with_residuals_, gradients,
                stream);
      launch_op(device, WriteStamps{node_.size(), flat_stamps_.places(), -1, stamp_, status}, stream);
    });
    inward_.run(stream);
    timer.time(Phase::encode, stream, [&] {
      check(received_stamps_, stream);
      const View own = stripe(node_.me);
      const ViewRange values{0, float_alignment, own.size - float_alignment, float_alignment};
      launch_op(device, SumStripes{own.as<float>(), received_.view().as<float>(), own.size, node_.size() - 1},
                {&values, 1}, {&own, 1}, stream);
    });
    across_nodes_->run(own_views_, stream);
    launch_op(device, WriteStamps{node_.size(), flat_stamps_.places(), node_.me, stamp_, status}, stream);
    outward_.run(stream);
    timer.time(Phase::decode, stream, [&] {
      check(flat_stamps_, stream);
      launch_op(device, Unflatten{status, flat, nullptr}, ranges_, gradients, stream);
    });
  }

 private:
  [[nodiscard]] View stripe(int member) const {
    return flat_.view().slice(stripe_starts_[member], stripe_starts_[member + 1] - stripe_starts_[member]);
  }

  /// Where this rank gets a member's gradients for its own stripe.
  [[nodiscard]] View own_stripe_from(int member) const {
    const View own = stripe(node_.me);
    if (member == node_.me) return own;
    return received_.view().slice((member - (member > node_.me ? 1 : 0)) * own.size, own.size);
  }

  void check(const PeerHeaders<float>& stamps, Stream stream) const {
    launch_op(context_.device(), CheckStamps{node_.size(), stamps.places(), stamp_, stamps.sink()}, stream);
  }

  const ExchangeContext& context_;
  const Subgroup& node_;
  Stamp stamp_;
  std::unique_ptr<Exchanger> across_nodes_;
  std::vector<ViewRange> ranges_;
  std::vector<ViewRange> with_residuals_;
  std::vector<ViewRange> without_residuals_;
  std::vector<std::int64_t> stripe_starts_{0};
  Buffer flat_;
  Buffer received_;
  std::vector<View> own_views_;
  PeerHeaders<float> flat_stamps_;
  PeerHeaders<float> received_stamps_;
  AllToAll inward_;
  AllToAll outward_;
};

}  // namespace

std::unique_ptr<Exchanger> make_two_level(const ExchangeContext& context,
                                          std::unique_ptr<Exchanger> across_nodes) {
  return std::make_unique<TwoLevel>(context, std::move(across_nodes));
}

}  // namespace gradwire
