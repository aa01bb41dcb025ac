#pragma once

#include <cuda_runtime_api.h>

#include "core/device_scope.hpp"

namespace gradwire::gpu {

/// Throws an Error that names `what` unless `status` is success.
void check(cudaError_t status, const char* what);

}  // namespace gradwire::gpu
