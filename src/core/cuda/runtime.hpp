#pragma once

#include <cuda_runtime_api.h>

#include "gradwire/device.hpp"

namespace gradwire::gpu {

/// Throws an Error that names `what` unless `status` is success.
void check(cudaError_t status, const char* what);

/// Makes a GPU current, and restores the caller's at the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = 0;
  bool changed_ = false;
};

}  // namespace gradwire::gpu
