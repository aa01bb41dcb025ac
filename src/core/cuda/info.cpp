#include <cstdlib>

#include "core/cuda/runtime.hpp"
#include "core/fail.hpp"

namespace gradwire {

CudaInfo cuda_info() {
  CudaInfo info;
  info.version = CUDART_VERSION;
  static_cast<void>(cudaDriverGetVersion(&info.driver_version));
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    if (info.driver_version == 0) {
      info.why_unavailable = "no NVIDIA driver is installed";
    } else {
      info.why_unavailable = cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status);
      // NOLINTNEXTLINE(concurrency-mt-unsafe): gradwire never changes the environment.
      if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
        info.why_unavailable += concat(" (CUDA_VISIBLE_DEVICES is \"", visible, "\")");
      }
    }
    return info;
  }
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    gpu::check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    info.gpus.push_back({properties.name, (properties.major * 10) + properties.minor,
                         static_cast<std::int64_t>(properties.totalGlobalMem)});
  }
  return info;
}

}  // namespace gradwire
