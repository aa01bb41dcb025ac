#include "cli/gpu.hpp"

#include <cuda_runtime_api.h>

#include <array>

#include "gradwire/error.hpp"

namespace gradwire::cli {

std::string claim_gpu(Device gpu) {
  std::array<char, 32> address{};
  cudaError_t status = cudaSetDevice(gpu.index);
  if (status == cudaSuccess) {
    status = cudaDeviceGetPCIBusId(address.data(), static_cast<int>(address.size()), gpu.index);
  }
  if (status != cudaSuccess) {
    throw Error(ErrorCode::device, "cannot open " + name_of(gpu) + ": " + cudaGetErrorString(status));
  }
  return address.data();
}

}  // namespace gradwire::cli
