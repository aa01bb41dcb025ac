#include "gradwire/device.hpp"

#include "core/deadline.hpp"
#include "core/fail.hpp"
#include "core/streams.hpp"

namespace gradwire {

std::string_view version() { return GRADWIRE_VERSION; }

std::string name_of(Device device) { return device.is_cuda() ? concat("cuda:", device.index) : "cpu"; }

void require_available(Device device) {
  if (!device.is_cuda()) return;
  const int count = gpu::device_count();
  if (device.index >= 0 && device.index < count) return;
  const std::string why =
      count == 0 ? cuda_info().why_unavailable : concat("this process sees ", count, " GPU(s)");
  fail(ErrorCode::unavailable, name_of(device), " is unavailable: ", why);
}

OwnedStream::OwnedStream(Device device, Priority priority) {
  require_available(device);
  if (device.is_cuda()) stream_ = gpu::create_stream(device, priority == Priority::high);
}

OwnedStream::~OwnedStream() {
  if (stream_ != nullptr) gpu::destroy_stream(stream_);
}

void synchronize(Device device, Stream stream, Seconds timeout) {
  if (device.is_cuda() && !poll_until(timeout, [&] { return gpu::is_idle(device, stream); })) {
    fail(ErrorCode::timeout, "work on ", name_of(device), " did not finish in ", timeout.count(), " s");
  }
}

void Event::wait(Seconds timeout) const {
  if (!poll_until(timeout, [&] { return is_done(); })) {
    fail(ErrorCode::timeout, "work on ", name_of(device_), " did not finish in ", timeout.count(), " s");
  }
}

Simd best_simd() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c") &&
      __builtin_cpu_supports("bmi2")) {
    return Simd::avx2;
  }
#endif
  return Simd::none;
}

std::string_view name_of(Simd simd) { return simd == Simd::avx2 ? "avx2" : "none"; }

}  // namespace gradwire
