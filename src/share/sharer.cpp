#include "gradwire/sharer.hpp"

#include <algorithm>

#include "comm/together.hpp"
#include "core/fail.hpp"
#include "encode/tensors.hpp"
#include "share/exchanger.hpp"
#include "share/handshake.hpp"
#include "share/phase_clock.hpp"

namespace gradwire {
namespace {

void refuse_native_settings(const SharerOptions& options) {
  const SharerOptions usual;
  const auto require = [](bool kept, const char* name) {
    if (!kept) fail(ErrorCode::invalid_argument, name, " must keep its default with the nd4j codec");
  };
  require(options.bits == usual.bits, "bits");
  require(options.exchange == usual.exchange || options.exchange == Exchange::gather, "exchange");
  require(options.guard == usual.guard, "guard");
  require(options.rounding == usual.rounding, "rounding");
  require(options.decay == usual.decay, "decay");
  require(options.step == usual.step, "step");
}

}  // namespace

std::string_view name_of(Exchange exchange) {
  switch (exchange) {
    case Exchange::gather:
      return "gather";
    case Exchange::dense:
      return "dense";
    default:
      break;
  }
  return "unknown";
}

struct Sharer::Impl {
  Impl(std::shared_ptr<Transport> over, std::vector<TensorSpec> specs, const SharerOptions& options)
      : transport(std::move(over)), tensors(std::move(specs)), clock(transport->device()) {
    check_tensors(tensors);
    check_options(native_options(options));
    if (options.nd4j) {
      refuse_native_settings(options);
      exchanger = make_nd4j_exchanger(*transport, tensors, options, *options.nd4j);
      return;
    }
    switch (options.exchange) {
      case Exchange::automatic:
      case Exchange::gather:
        exchanger = make_gather_exchanger(*transport, tensors, options);
        return;
      case Exchange::dense:
        exchanger = make_dense_exchanger(*transport, tensors, options);
        return;
      default:
        break;
    }
    fail(ErrorCode::invalid_argument, "unknown exchange ", static_cast<int>(options.exchange));
  }

  [[nodiscard]] std::size_t index_of(std::string_view name) const {
    const auto found = std::ranges::find(tensors, name, &TensorSpec::name);
    if (found == tensors.end()) fail(ErrorCode::invalid_argument, "there is no tensor \"", name, "\"");
    return found - tensors.begin();
  }

  std::shared_ptr<Transport> transport;
  std::vector<TensorSpec> tensors;
  PhaseClock clock;
  std::unique_ptr<Exchanger> exchanger;
};

Sharer::Sharer(std::shared_ptr<Transport> transport, std::vector<TensorSpec> tensors,
               const SharerOptions& options) {
  if (!transport) fail(ErrorCode::invalid_argument, "the transport is null");
  comm::succeed_or_fail_together(
      *transport, [&] { impl_ = std::make_unique<Impl>(transport, std::move(tensors), options); });
  require_same_setup(*transport, impl_->tensors, options);
}

Sharer::Sharer(Sharer&&) noexcept = default;
Sharer& Sharer::operator=(Sharer&&) noexcept = default;
Sharer::~Sharer() = default;

void Sharer::average(std::span<const View> gradients, Stream stream) {
  check_view_count(impl_->tensors.size(), gradients.size(), "gradient");
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    check_gradient(impl_->tensors[index], gradients[index], impl_->transport->device());
  }
  impl_->clock.end(Phase::idle, stream);
  if (impl_->exchanger->survey(gradients, stream)) {
    impl_->clock.end(Phase::encode, stream);
    impl_->exchanger->exchange_sizes();
    impl_->clock.end(Phase::exchange, stream);
  }
  impl_->exchanger->encode(gradients, stream);
  impl_->clock.end(Phase::encode, stream);
  impl_->exchanger->exchange(stream);
  impl_->clock.end(Phase::exchange, stream);
  impl_->exchanger->decode(gradients, stream);
  impl_->clock.end(Phase::decode, stream);
}

void Sharer::synchronize(Stream stream) {
  impl_->transport->synchronize(stream);
  impl_->exchanger->check();
}

ConstView Sharer::residual(std::string_view name) {
  return impl_->exchanger->residual(impl_->index_of(name));
}

ConstView Sharer::dropped(std::string_view name) { return impl_->exchanger->dropped(impl_->index_of(name)); }

SharerStats Sharer::stats(Stream stream) {
  synchronize(stream);
  const PhaseTimes times = impl_->clock.read(stream);
  std::int64_t elements = 0;
  for (const TensorSpec& tensor : impl_->tensors) elements += tensor.elements;
  SharerStats stats{.steps = times.steps,
                    .dense_bytes = ring_bytes(elements, impl_->transport->size(), times.steps),
                    .encode_seconds = times.seconds(Phase::encode),
                    .exchange_seconds = times.seconds(Phase::exchange),
                    .decode_seconds = times.seconds(Phase::decode)};
  impl_->exchanger->report(stats, stream);
  return stats;
}

}  // namespace gradwire
