#include "memory/gpu_memory.hpp"

#include "core/cuda/runtime.hpp"
#include "core/fail.hpp"

namespace gradwire::gpu {

std::shared_ptr<void> allocate(Device device, std::size_t bytes) {
  const DeviceScope scope(device);
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), concat("allocating ", bytes, " bytes on ", name_of(device)).c_str());
  return {data, [](void* owned) { static_cast<void>(cudaFree(owned)); }};
}

std::shared_ptr<void> allocate_pinned(Device device, std::size_t bytes) {
  const DeviceScope scope(device);
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        concat("allocating ", bytes, " bytes of pinned memory").c_str());
  return {data, [](void* owned) { static_cast<void>(cudaFreeHost(owned)); }};
}

void copy(Device device, const void* from, void* to, std::size_t bytes, Stream stream) {
  const DeviceScope scope(device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
}

void zero(Device device, void* data, std::size_t bytes, Stream stream) {
  const DeviceScope scope(device);
  check(cudaMemsetAsync(data, 0, bytes, stream), "cudaMemsetAsync");
}

}  // namespace gradwire::gpu
