#include "core/streams.hpp"

#include "core/cuda/runtime.hpp"

namespace gradwire {

Event::Event(Device device) : device_(device) {
  if (!device.is_cuda()) return;
  const gpu::DeviceScope scope(device);
  gpu::check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "creating an event");
}

Event::~Event() {
  if (event_ != nullptr) gpu::release_on(device_, [&] { return cudaEventDestroy(event_); });
}

void Event::record(Stream stream) {
  if (event_ == nullptr) return;
  const gpu::DeviceScope scope(device_);
  gpu::check(cudaEventRecord(event_, stream), "recording an event");
}

void Event::hold(Stream stream) const {
  if (event_ == nullptr) return;
  const gpu::DeviceScope scope(device_);
  gpu::check(cudaStreamWaitEvent(stream, event_), "making a stream wait for an event");
}

bool Event::is_done() const {
  if (event_ == nullptr) return true;
  const gpu::DeviceScope scope(device_);
  const cudaError_t status = cudaEventQuery(event_);
  if (status == cudaErrorNotReady) return false;
  gpu::check(status, "querying an event");
  return true;
}

}  // namespace gradwire
