#include "core/cuda/runtime.hpp"
#include "support/stall.hpp"

namespace gradwire::test {
namespace {

__device__ std::uint64_t nanoseconds() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void spin(volatile std::int32_t* state, std::uint64_t longest) {
  const std::uint64_t start = nanoseconds();
  while (*state == Stall::holding) {
    if (nanoseconds() - start > longest) *state = Stall::expired;
  }
}

}  // namespace

void Stall::launch(Device gpu, Seconds longest, Stream stream) {
  const gpu::DeviceScope scope(gpu);
  spin<<<1, 1, 0, stream>>>(state_, static_cast<std::uint64_t>(longest.count() * 1e9));
  gpu::check(cudaGetLastError(), "launching the spin kernel");
}

}  // namespace gradwire::test
