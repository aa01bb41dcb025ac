#include <algorithm>

#include "core/cuda/launch.cuh"
#include "share/dense_steps.hpp"
#include "share/phase_clock.hpp"

namespace gradwire::gpu {
namespace {

__global__ void end_phase_kernel(PhaseTimes* times, Phase phase) {
  std::int64_t nanoseconds = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  times->end(phase, nanoseconds);
}

constexpr int block_threads = 256;

template <class Step, class T>
__global__ void element_kernel(std::int64_t count, Step step) {
  const std::int64_t stride = std::int64_t{gridDim.x} * block_threads;
  for (auto index = (std::int64_t{blockIdx.x} * block_threads) + threadIdx.x; index < count;
       index += stride) {
    step.template at<T>(index);
  }
}

}  // namespace

void end_phase(Device device, PhaseTimes* times, Phase phase, Stream stream) {
  const DeviceScope scope(device);
  launch(end_phase_kernel, {}, stream, times, phase);
}

template <class Step>
void for_each_element(Device device, std::int64_t count, const Step& step, Stream stream) {
  constexpr std::int64_t max_blocks = 1 << 16;
  const DeviceScope scope(device);
  const Grid grid{std::min((count + block_threads - 1) / block_threads, max_blocks), block_threads};
  with_gradient_type(step.dtype, [&](auto type) {
    launch(element_kernel<Step, decltype(type)>, grid, stream, count, step);
  });
}

template void for_each_element(Device, std::int64_t, const PackDense&, Stream);
template void for_each_element(Device, std::int64_t, const UnpackDense&, Stream);
template void for_each_element(Device, std::int64_t, const FinishDense&, Stream);

}  // namespace gradwire::gpu
