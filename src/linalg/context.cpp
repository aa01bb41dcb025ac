#include "core/fail.hpp"
#include "linalg/backend.hpp"

namespace gradwire::linalg {

Context::Context(Device device, Stream stream) : device_(device), stream_(stream) {
  require_available(device);
  backend_ = device.is_cuda() ? detail::make_cuda_backend(device, stream) : detail::make_cpu_backend();
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

detail::Backend& detail::Backend::of(Context& context) {
  if (!context.backend_) fail(ErrorCode::invalid_argument, "the context was moved from");
  return *context.backend_;
}

}  // namespace gradwire::linalg
