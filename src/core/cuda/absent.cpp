#include "core/device_scope.hpp"
#include "core/fail.hpp"
#include "core/streams.hpp"
#include "core/trace.hpp"

namespace gradwire {

int gpu::device_count() { return 0; }

void gpu::make_current(Device /*device*/) { fail(ErrorCode::unavailable, built_without_cuda); }

Stream gpu::create_stream(Device /*device*/, bool /*urgent*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void gpu::destroy_stream(Stream /*stream*/) noexcept {}

bool gpu::is_idle(Device /*device*/, Stream /*stream*/) { fail(ErrorCode::unavailable, built_without_cuda); }

bool gpu::is_capturing(Device /*device*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

// NOLINTBEGIN(modernize-use-equals-default): the headers' destructors have work to do in a build with CUDA.
gpu::DeviceScope::DeviceScope(Device device) { require_available(device); }
gpu::DeviceScope::~DeviceScope() {
  static_cast<void>(previous_);
  static_cast<void>(changed_);
}

Event::Event(Device device) : device_(device) { require_available(device); }
Event::~Event() {}
void Event::record(Stream /*stream*/) { static_cast<void>(event_); }
void Event::hold(Stream /*stream*/) const {}
bool Event::is_done() const { return true; }

TraceRange::TraceRange(const char* /*name*/) {}
TraceRange::~TraceRange() {}
// NOLINTEND(modernize-use-equals-default)

}  // namespace gradwire
