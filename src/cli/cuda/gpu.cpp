#include "cli/gpu.hpp"

#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include "gradwire/error.hpp"

namespace gradwire::cli {

std::string claim_gpu(Device gpu) {
  cudaDeviceProp properties{};
  cudaError_t status = cudaSetDevice(gpu.index);
  if (status == cudaSuccess) status = cudaGetDeviceProperties(&properties, gpu.index);
  if (status != cudaSuccess) {
    throw Error(ErrorCode::device, "cannot open " + name_of(gpu) + ": " + cudaGetErrorString(status));
  }
  std::string uuid;
  for (const char byte : properties.uuid.bytes)
    uuid += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return uuid;
}

}  // namespace gradwire::cli
