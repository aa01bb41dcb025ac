#include <limits>

#include "cli/bench/memory/measures.hpp"
#include "core/cuda/runtime.hpp"

namespace gradwire::cli::bench {

void keep_driver_pool(Device gpu) {
  cudaMemPool_t pool = nullptr;
  gpu::check(cudaDeviceGetMemPool(&pool, gpu.index), "cudaDeviceGetMemPool");
  std::uint64_t all = std::numeric_limits<std::uint64_t>::max();
  gpu::check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &all), "cudaMemPoolSetAttribute");
}

void driver_pool_round(std::span<const std::int64_t> sizes, std::span<void*> places, Stream stream) {
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    gpu::check(cudaMallocAsync(&places[index], static_cast<std::size_t>(sizes[index]), stream),
               "cudaMallocAsync");
  }
  for (void* place : places) gpu::check(cudaFreeAsync(place, stream), "cudaFreeAsync");
}

}  // namespace gradwire::cli::bench
