#include "share/native/exchanger.hpp"

namespace gradwire {
namespace {

/// Sums each stripe inside the node in float32, has another exchanger average it across nodes, and hands the
/// results around. Each stripe is packed as a stamp, followed by its share of each tensor.
class TwoLevel final : public Exchanger {
 public:
  TwoLevel(const ExchangeContext& context, std::unique_ptr<Exchanger> across_nodes)
      : context_(context),
        node_(context.plan.node),
        stamp_(context.store.stamp(context.hash)),
        across_nodes_(std::move(across_nodes)),
        inward_(context, true),
        outward_(context, true) {
    std::vector<Shard> own(context.tensors.size());
    for (int member = 0; member < node_.size(); ++member) {
      std::int64_t end = stripe_starts_.back() + stripe_alignment;
      for (std::size_t view = 0; view < context.tensors.size(); ++view) {
        const OwnedShard share = shard_of(context.plan.stripes[context.tensors[view]], member);
        if (share.elements > 0) ranges_.push_back({view, share.first, share.elements, end});
        if (member == node_.me) own[view] = {end, share.elements};
        end += stripe_floats(share.elements);
      }
      stripe_starts_.push_back(end);
    }
    packed_ = Buffer::zeros(context.device(), DType::float32, stripe_starts_.back());
    received_ = Buffer::zeros(context.device(), DType::float32, stripe(node_.me).size * (node_.size() - 1));
    for (const Shard& share : own) own_views_.push_back(packed_.view().slice(share.first, share.elements));

    packed_stamps_ = {context, node_, [&](int member) { return stripe(member); }};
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
    auto* packed = packed_.view().as<float>();
    timer.time(Phase::encode, stream, [&] {
      // What passes cannot overflow a node's sum, so all ranks agree on what is finite before they encode.
      const float limit = float_of(native::overflow_bits) / static_cast<float>(node_.size());
      launch_op(device, Pack{status, bits_of(limit), 1, packed, nullptr}, ranges_, gradients, stream);
      launch_op(device, WriteStamps{node_.size(), packed_stamps_.places(), -1, stamp_, status}, stream);
    });
    inward_.run(stream);
    timer.time(Phase::encode, stream, [&] {
      check(received_stamps_, stream);
      const View own = stripe(node_.me);
      const ViewRange values{0, stripe_alignment, own.size - stripe_alignment, stripe_alignment};
      launch_op(device, SumStripes{own.as<float>(), received_.view().as<float>(), own.size, node_.size() - 1},
                {&values, 1}, {&own, 1}, stream);
    });
    across_nodes_->run(own_views_, stream);
    launch_op(device, WriteStamps{node_.size(), packed_stamps_.places(), node_.me, stamp_, status}, stream);
    outward_.run(stream);
    timer.time(Phase::decode, stream, [&] {
      check(packed_stamps_, stream);
      launch_op(device, Unpack{status, packed, nullptr}, ranges_, gradients, stream);
    });
  }

 private:
  [[nodiscard]] View stripe(int member) const {
    return packed_.view().slice(stripe_starts_[member], stripe_starts_[member + 1] - stripe_starts_[member]);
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
  const Group& node_;
  Stamp stamp_;
  std::unique_ptr<Exchanger> across_nodes_;
  std::vector<ViewRange> ranges_;
  std::vector<std::int64_t> stripe_starts_{0};
  Buffer packed_;
  Buffer received_;
  std::vector<View> own_views_;
  PeerHeaders<float> packed_stamps_;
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
