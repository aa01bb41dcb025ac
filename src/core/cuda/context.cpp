#include "core/cuda/context.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include "core/cuda/runtime.hpp"
#include "core/streams.hpp"

namespace gradwire::gpu {
namespace {

/// The driver is not linked, so that gradwire loads on a machine without one.
template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name));
}

}  // namespace

Context current_context() noexcept {
  static auto* const get_current = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  Context context = nullptr;
  static_cast<void>(get_current(&context));
  return context;
}

void set_context(Context context) noexcept {
  static auto* const set_current = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  static_cast<void>(set_current(context));
}

DeviceScope::DeviceScope(Device device) {
  if (!device.is_cuda()) return;
  int index = 0;
  check(cudaGetDevice(&index), "cudaGetDevice");
  previous_ = current_context();
  changed_ = previous_ == nullptr || index != device.index;
  if (changed_) make_current(device);
}

DeviceScope::~DeviceScope() {
  if (changed_) set_context(previous_);
}

void destroy_stream(Stream stream) noexcept {
  static auto* const context_of = driver_function<CUresult(CUstream, CUcontext*)>("cuStreamGetCtx");
  Context own = nullptr;
  if (context_of(stream, &own) != CUDA_SUCCESS) return;  // CUDA has shut down, and the stream is gone.
  Context previous = current_context();
  set_context(own);
  static_cast<void>(cudaStreamDestroy(stream));
  set_context(previous);
}

}  // namespace gradwire::gpu
