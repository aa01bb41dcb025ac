#include "comm/add.hpp"

#include "core/cuda/launch.cuh"

namespace gradwire::comm {
namespace {

__global__ void add_kernel(const float* __restrict__ term, float* __restrict__ sum, std::int64_t count) {
  const std::int64_t stride = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t i = (std::int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; i < count; i += stride) {
    sum[i] += term[i];
  }
}

}  // namespace

void add_on_gpu(Device device, const float* term, float* sum, std::int64_t count, Stream stream) {
  constexpr int threads = 256;
  const gpu::DeviceScope scope(device);
  gpu::launch(add_kernel, gpu::strided_grid(count, threads), stream, term, sum, count);
}

}  // namespace gradwire::comm
