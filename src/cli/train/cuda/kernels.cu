#include <cuda_runtime.h>

#include <string>

#include "cli/train/kernels.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli::train {
namespace {

constexpr int block_threads = 256;

template <class Kernel>
__global__ void for_each_index(Kernel kernel, std::int64_t count) {
  const std::int64_t index = (std::int64_t{blockIdx.x} * block_threads) + threadIdx.x;
  if (index < count) kernel(index);
}

}  // namespace

template <class Kernel>
void run_on_gpu(Kernel kernel, std::int64_t count, Stream stream) {
  const cudaLaunchConfig_t config{
      .gridDim = dim3(static_cast<unsigned>((count + block_threads - 1) / block_threads)),
      .blockDim = dim3(block_threads),
      .stream = stream};
  const cudaError_t status = cudaLaunchKernelEx(&config, for_each_index<Kernel>, kernel, count);
  if (status != cudaSuccess) {
    throw Error(ErrorCode::device, std::string("a training kernel failed: ") + cudaGetErrorString(status));
  }
}

template void run_on_gpu(GatherInputs, std::int64_t, Stream);
template void run_on_gpu(SoftmaxLoss, std::int64_t, Stream);
template void run_on_gpu(SgdStep, std::int64_t, Stream);
template void run_on_gpu(AdamwStep, std::int64_t, Stream);
template void run_on_gpu(ApplyUpdate, std::int64_t, Stream);

}  // namespace gradwire::cli::train
