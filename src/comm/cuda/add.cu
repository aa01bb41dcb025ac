#include "comm/add.hpp"

#include "core/cuda/launch.cuh"
#include "core/floats.hpp"

namespace gradwire::comm {
namespace {

template <class T>
__global__ void add_kernel(const T* __restrict__ term, T* __restrict__ sum, std::int64_t count) {
  const std::int64_t stride = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t i = (std::int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; i < count; i += stride) {
    sum[i] = narrow<T>(widen(sum[i]) + widen(term[i]));
  }
}

template <class T>
void launch_add(ConstView term, View sum, Stream stream) {
  constexpr int threads = 256;
  gpu::launch(add_kernel<T>, gpu::strided_grid(sum.size, threads), stream, static_cast<const T*>(term.data),
              static_cast<T*>(sum.data), sum.size);
}

}  // namespace

void add_on_gpu(ConstView term, View sum, Stream stream) {
  const gpu::DeviceScope scope(sum.device);
  with_gradient_type(sum.dtype, [&](auto type) { launch_add<decltype(type)>(term, sum, stream); });
}

}  // namespace gradwire::comm
