#include <algorithm>

#include "comm/add.hpp"
#include "core/cuda/runtime.hpp"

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
  constexpr std::int64_t most_blocks = 1 << 16;
  const auto blocks = static_cast<unsigned>(std::min((count + threads - 1) / threads, most_blocks));
  const gpu::DeviceScope scope(device);
  add_kernel<<<blocks, threads, 0, stream>>>(term, sum, count);
  gpu::check(cudaGetLastError(), "launching a sum");
}

}  // namespace gradwire::comm
