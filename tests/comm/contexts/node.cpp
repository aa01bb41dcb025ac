#include "comm/contexts/node.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <mutex>

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier, readability-named-parameter)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): these are CUDA's functions.
struct CUctx_st {};

namespace gradwire::test {
namespace {

struct Resource {
  int gpu;
  cudaMemoryType type;
  std::size_t bytes;
};

std::recursive_mutex mutex;
std::array<CUctx_st, node::gpus> primary_contexts;
node::Calls made;
node::Calls worked;
std::map<const char*, Resource> alive;
thread_local int current_gpu = node::none;

CUcontext context_of(int gpu) { return gpu == node::none ? nullptr : &primary_contexts.at(gpu); }

cudaError_t choose(int gpu, const char* call) {
  if (gpu < 0 || gpu >= node::gpus) return cudaErrorInvalidDevice;
  const std::scoped_lock lock(mutex);
  current_gpu = gpu;
  made.emplace(gpu, call);
  return cudaSuccess;
}

cudaError_t use(const char* call) {
  const std::scoped_lock lock(mutex);
  if (current_gpu == node::none) choose(0, call);
  worked.emplace(current_gpu, call);
  return cudaSuccess;
}

template <class Handle>
cudaError_t create(const char* call, Handle* handle, std::size_t bytes = 1,
                   cudaMemoryType type = cudaMemoryTypeUnregistered) {
  const std::scoped_lock lock(mutex);
  use(call);
  void* data = nullptr;
  if (posix_memalign(&data, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  alive[static_cast<char*>(data)] = {current_gpu, type, bytes};
  *handle = static_cast<Handle>(std::memset(data, 0, bytes));
  return cudaSuccess;
}

cudaError_t destroy(const char* call, void* handle) {
  const std::scoped_lock lock(mutex);
  alive.erase(static_cast<char*>(handle));
  std::free(handle);
  return use(call);
}

Resource resource_at(const void* address) {
  const std::scoped_lock lock(mutex);
  const auto* const place = static_cast<const char*>(address);
  if (const auto next = alive.upper_bound(place); next != alive.begin()) {
    const auto& [start, resource] = *std::prev(next);
    if (place < start + resource.bytes) return resource;
  }
  return {node::none, cudaMemoryTypeUnregistered, 0};
}

template <class T, class Value>
cudaError_t answer(T* target, Value value) {
  *target = value;
  return cudaSuccess;
}

}  // namespace

void node::reset() {
  const std::scoped_lock lock(mutex);
  made.clear();
  worked.clear();
  current_gpu = none;
}

node::Calls node::contexts() {
  const std::scoped_lock lock(mutex);
  return made;
}

node::Calls node::work() {
  const std::scoped_lock lock(mutex);
  return worked;
}

void node::note_work(const char* call) { use(call); }

int node::current() { return current_gpu; }

int node::resources() {
  const std::scoped_lock lock(mutex);
  return static_cast<int>(alive.size());
}

}  // namespace gradwire::test

using namespace gradwire::test;  // NOLINT(google-build-using-namespace): CUDA's functions are global.

extern "C" {

// The driver's calls make no context.

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_of(current_gpu);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_gpu = context == nullptr ? node::none : static_cast<int>(context - primary_contexts.data());
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = context_of(resource_at(stream).gpu);
  return CUDA_SUCCESS;
}

// Neither do queries about the GPUs, nor the calls with which nvcc's code registers its kernels.

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, node::gpus); }
cudaError_t cudaGetDevice(int* gpu) { return answer(gpu, current_gpu == node::none ? 0 : current_gpu); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 8); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t) { return "an error of the stand-in"; }
const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  *properties = {.name = "stand-in"};
  properties->uuid.bytes[0] = static_cast<char>(gpu);
  return cudaSuccess;
}

void** __cudaRegisterFatBinary() { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
cudaError_t __cudaPushCallConfiguration() { return cudaSuccess; }
cudaError_t __cudaPopCallConfiguration() { return cudaSuccess; }

// All others do.

cudaError_t cudaSetDevice(int gpu) { return choose(gpu, __func__); }

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return create(__func__, data, bytes, cudaMemoryTypeDevice);
}
cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t) { return cudaMalloc(data, bytes); }
cudaError_t cudaMallocManaged(void** data, size_t bytes, unsigned) {
  return create(__func__, data, bytes, cudaMemoryTypeManaged);
}
cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  return create(__func__, data, bytes, cudaMemoryTypeHost);
}
cudaError_t cudaFree(void* data) { return destroy(__func__, data); }
cudaError_t cudaFreeAsync(void* data, cudaStream_t) { return destroy(__func__, data); }
cudaError_t cudaFreeHost(void* data) { return destroy(__func__, data); }
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t*, void*) { return use(__func__); }
cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t, unsigned) { return create(__func__, data); }
cudaError_t cudaIpcCloseMemHandle(void* data) { return destroy(__func__, data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const Resource found = resource_at(data);
  *attributes = {.type = found.type, .device = found.gpu};
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): so does CUDA.
  if (found.type != cudaMemoryTypeUnregistered) attributes->devicePointer = const_cast<void*>(data);
  return use(__func__);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  std::memmove(to, from, bytes);
  return use(__func__);
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  std::memset(data, value, bytes);
  return use(__func__);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int*, int*) { return use(__func__); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return create(__func__, stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return destroy(__func__, stream); }
cudaError_t cudaStreamQuery(cudaStream_t) { return node::is_stuck ? cudaErrorNotReady : use(__func__); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return use(__func__); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return use(__func__); }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return use(__func__);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(__func__, event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(__func__, event); }
cudaError_t cudaEventQuery(cudaEvent_t) { return use(__func__); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return use(__func__); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {.ptxVersion = 75};
  return use(__func__);
}
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return use(__func__); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return use(__func__); }
cudaError_t __cudaGetKernel() { return use(__func__); }
cudaError_t __cudaLaunchKernel() { return use(__func__); }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier, readability-named-parameter)
