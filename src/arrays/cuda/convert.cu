#include <algorithm>

#include "arrays/convert.hpp"
#include "arrays/number.hpp"
#include "core/cuda/launch.cuh"
#include "memory/gpu_memory.hpp"

namespace gradwire::gpu {
namespace {

using Index = unsigned long long;  // The type that atomicMin takes.

constexpr int block_threads = 256;

__device__ std::int64_t first_index() { return (std::int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; }
__device__ std::int64_t index_step() { return std::int64_t{gridDim.x} * blockDim.x; }

__global__ void find_misfit(ConstView from, DType to, Index* first) {
  for (std::int64_t index = first_index(); index < from.size; index += index_step()) {
    if (fits(read_number(from.data, from.dtype, index), to)) continue;
    atomicMin(first, static_cast<Index>(index));
    return;
  }
}

__global__ void convert_elements(ConstView from, View to) {
  for (std::int64_t index = first_index(); index < from.size; index += index_step()) {
    write_number(read_number(from.data, from.dtype, index), to.data, to.dtype, index);
  }
}

}  // namespace

std::int64_t first_misfit(ConstView from, DType to, Stream stream) {
  const DeviceScope scope(from.device);
  // In stream order, because cudaFree would wait for the whole device.
  Index* first = nullptr;
  check(cudaMallocAsync(&first, sizeof(Index), stream), "allocating a conversion's verdict");
  const auto release = [stream](Index* owned) { static_cast<void>(cudaFreeAsync(owned, stream)); };
  const std::unique_ptr<Index, decltype(release)> owner(first, release);

  check(cudaMemsetAsync(first, 0xFF, sizeof(Index), stream), "cudaMemsetAsync");
  launch(find_misfit, strided_grid(from.size, block_threads), stream, from, to, first);
  synchronize(from.device, stream);  // The copy would wait too, but without a deadline.
  Index found = 0;
  copy(from.device, first, &found, sizeof found, stream);
  synchronize(from.device, stream);
  return static_cast<std::int64_t>(std::min(found, static_cast<Index>(from.size)));
}

void convert(ConstView from, View to, Stream stream) {
  const DeviceScope scope(to.device);
  launch(convert_elements, strided_grid(from.size, block_threads), stream, from, to);
}

}  // namespace gradwire::gpu
