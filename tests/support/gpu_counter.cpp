// The linker's --wrap sends the program's calls of cudaMalloc and cudaFree here.

#include "support/gpu_counter.hpp"

#include <cuda_runtime_api.h>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker chooses these names.
extern "C" {

cudaError_t __real_cudaMalloc(void** data, std::size_t bytes);
cudaError_t __real_cudaFree(void* data);

cudaError_t __wrap_cudaMalloc(void** data, std::size_t bytes) {
  const cudaError_t status = __real_cudaMalloc(data, bytes);
  if (status == cudaSuccess) ++gradwire::test::live_gpu_allocations;
  return status;
}

cudaError_t __wrap_cudaFree(void* data) {
  if (data != nullptr) --gradwire::test::live_gpu_allocations;
  return __real_cudaFree(data);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
