#pragma once

#include "gradwire/device.hpp"

struct CUctx_st;

// A context costs hundreds of MB on its GPU. CUDA makes one when a thread chooses that GPU, and makes one on
// GPU 0 when a thread that has chosen none calls almost any function. So every call of CUDA, in destructors
// too, stands in one of these scopes. Only queries about the GPUs themselves need none.
namespace gradwire::gpu {

/// Makes a GPU current, and at the end of the scope restores the thread's context, or its lack of one. It is
/// legal in a graph capture. For the CPU it does nothing.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUctx_st* previous_ = nullptr;
  bool changed_ = false;
};

/// For destructors. Calls `release` in the scope of the device, and ignores its result.
template <class Release>
void release_on(Device device, Release release) noexcept {
  try {
    const DeviceScope scope(device);
    static_cast<void>(release());
  } catch (const Error&) {
    // CUDA has shut down or failed, and the resource is gone with it.
  }
}

}  // namespace gradwire::gpu
