#include "capi/callback_transport.hpp"
#include "capi/conversions.hpp"
#include "capi/status.hpp"
#include "comm/checked_transport.hpp"
#include "core/streams.hpp"
#include "memory/gpu_memory.hpp"

namespace gw = gradwire;
using gw::capi::guarded;
using gw::capi::required;

namespace {

constexpr std::size_t oldest_collectives_size = 72;

gw::TransportOptions transport_options(gradwire_device device, double timeout) {
  return {gw::capi::device_from(device), gw::capi::or_default(gw::Seconds(timeout), gw::default_timeout)};
}

}  // namespace

gradwire_status gradwire_stream_wait(gradwire_device device, gradwire_stream stream, gradwire_stream other) {
  return guarded([&] {
    const gw::Device place = gw::capi::device_from(device);
    gw::require_available(place);
    gw::Event reached(place);
    reached.record(static_cast<gw::Stream>(other));
    reached.hold(static_cast<gw::Stream>(stream));
  });
}

gradwire_status gradwire_device_of(gradwire_device user, const void* data, gradwire_device* found) {
  return guarded([&] {
    gradwire_device& target = required(found, "found");
    const gw::Device gpu = gw::capi::device_from(user);
    if (!gpu.is_cuda()) gw::fail(gw::ErrorCode::invalid_argument, "only a GPU can tell where memory lies");
    gw::require_available(gpu);
    const gw::Device place = gw::gpu::device_of(gpu, data);
    target = {place.is_cuda() ? GRADWIRE_CUDA : GRADWIRE_CPU, place.index};
  });
}

gradwire_status gradwire_transport_create_in_process(gradwire_device device, int32_t ranks, double timeout,
                                                     gradwire_transport** transports) {
  return guarded([&] {
    gw::comm::check_in_process_ranks(ranks);
    const std::span targets = gw::capi::array_of(transports, ranks, "transports");
    std::ranges::fill(targets, nullptr);
    std::vector<std::unique_ptr<gradwire_transport>> made;
    for (auto& transport : gw::in_process_transports(ranks, transport_options(device, timeout))) {
      made.push_back(std::make_unique<gradwire_transport>(gradwire_transport{std::move(transport)}));
    }
    std::ranges::transform(made, targets.begin(), [](auto& handle) { return handle.release(); });
  });
}

gradwire_status gradwire_transport_create(gradwire_device device, const gradwire_collectives* collectives,
                                          double timeout, gradwire_transport** transport) {
  return guarded([&] {
    required(transport, "transport") = nullptr;
    const auto calls = gw::capi::Sized(collectives, oldest_collectives_size, "collectives").read();
    *transport = new gradwire_transport{
        std::make_shared<gw::capi::CallbackTransport>(calls, transport_options(device, timeout))};
  });
}

void gradwire_transport_detach(gradwire_transport* transport) {
  if (transport == nullptr) return;
  if (auto* callbacks = dynamic_cast<gw::capi::CallbackTransport*>(transport->transport.get())) {
    callbacks->detach();
  }
}

void gradwire_transport_destroy(gradwire_transport* transport) { delete transport; }
