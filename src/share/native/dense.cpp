#include "share/native/exchanger.hpp"

namespace gradwire {
namespace {

/// A bucket goes through one float32 all-reduce, followed by a place for each rank's stamp.
class Dense final : public Exchanger {
 public:
  explicit Dense(const ExchangeContext& context)
      : context_(context),
        flat_(
            Buffer::zeros(context.device(), DType::float32, context.elements + context.transport().ranks())),
        stamps_(context, context.plan.across,
                [&](int rank) { return flat_.view().slice(context.elements + rank, 1); }) {
    std::int64_t start = 0;
    for (const std::size_t tensor : context.tensors) {
      const std::int64_t length = context.store.tensor(tensor).elements;
      ranges_.push_back({ranges_.size(), 0, length, start, context.residuals.start(tensor)});
      start += length;
    }
    context.transport().reserve(flat_.view().bytes());
  }

  void run(std::span<const View> gradients, Stream stream) override {
    Transport& transport = context_.transport();
    const Device device = context_.device();
    const NativeStore& store = context_.store;
    const Stamp stamp = store.stamp(context_.hash);
    auto* flat = flat_.view().as<float>();
    context_.timer.time(Phase::encode, stream, [&] {
      // Dividing first keeps the sum from overflowing.
      launch_op(device, context_.residuals.flatten(context_.mean_weight(), flat), ranges_, gradients, stream);
      launch_op(device,
                WriteStamps{transport.ranks(), stamps_.places(), transport.rank(), stamp, store.status()},
                stream);
    });
    context_.timer.time(Phase::exchange, stream, [&] { transport.all_reduce(flat_.view(), stream); },
                        {.bytes_sent = ring_bytes(flat_.size(), transport.ranks())});
    context_.timer.time(Phase::decode, stream, [&] {
      launch_op(device, CheckStamps{transport.ranks(), stamps_.places(), stamp, stamps_.sink()}, stream);
      launch_op(device, context_.residuals.unflatten_or_drop(flat), ranges_, gradients, stream);
    });
  }

 private:
  const ExchangeContext& context_;
  std::vector<ViewRange> ranges_;
  Buffer flat_;
  PeerHeaders<float> stamps_;
};

}  // namespace

std::unique_ptr<Exchanger> make_dense(const ExchangeContext& context) {
  return std::make_unique<Dense>(context);
}

}  // namespace gradwire
