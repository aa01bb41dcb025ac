#include "memory/gpu_memory.hpp"

#include <bit>

#include "core/cuda/runtime.hpp"
#include "core/fail.hpp"

namespace gradwire::gpu {
namespace {

std::shared_ptr<void> own(Device device, void* data, cudaError_t (*release)(void*)) {
  return {data, [=](void* owned) { release_on(device, [&] { return release(owned); }); }};
}

}  // namespace

std::shared_ptr<void> allocate(Device device, std::size_t bytes) {
  const DeviceScope scope(device);
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), concat("allocating ", bytes, " bytes on ", name_of(device)).c_str());
  return own(device, data, cudaFree);
}

std::shared_ptr<void> allocate_pinned(Device device, std::size_t bytes) {
  const DeviceScope scope(device);
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        concat("allocating ", bytes, " bytes of pinned memory").c_str());
  return own(device, data, cudaFreeHost);
}

void copy(Device device, const void* from, void* to, std::size_t bytes, Stream stream) {
  const DeviceScope scope(device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "cudaMemcpyAsync");
}

void zero(Device device, void* data, std::size_t bytes, Stream stream) {
  const DeviceScope scope(device);
  check(cudaMemsetAsync(data, 0, bytes, stream), "cudaMemsetAsync");
}

IpcHandle export_memory(Device device, void* data) {
  const DeviceScope scope(device);
  cudaIpcMemHandle_t handle{};
  check(cudaIpcGetMemHandle(&handle, data), "sharing GPU memory");
  return std::bit_cast<IpcHandle>(handle);
}

std::shared_ptr<void> import_memory(Device device, const IpcHandle& handle) {
  const DeviceScope scope(device);
  void* data = nullptr;
  check(
      cudaIpcOpenMemHandle(&data, std::bit_cast<cudaIpcMemHandle_t>(handle), cudaIpcMemLazyEnablePeerAccess),
      "opening shared GPU memory");
  return own(device, data, cudaIpcCloseMemHandle);
}

Device device_of(Device user, const void* data) {
  const DeviceScope scope(user);
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, data), "cudaPointerGetAttributes");
  if (attributes.type == cudaMemoryTypeDevice) return Device::cuda(attributes.device);
  return attributes.devicePointer != nullptr ? user : Device::cpu();
}

}  // namespace gradwire::gpu
