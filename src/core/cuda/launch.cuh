#pragma once

#include <algorithm>
#include <cstddef>

#include "core/cuda/overlap.cuh"
#include "core/cuda/runtime.hpp"
#include "core/divide.hpp"
#include "core/streams.hpp"

namespace gradwire::gpu {

struct Grid {
  std::int64_t blocks = 1;
  int threads = 1;
  std::size_t shared_bytes = 0;
  /// It may start before the kernel ahead of it has ended, and must then wait for that kernel's results
  /// itself.
  bool overlaps = false;
};

/// For a kernel that strides over its items: a thread for each, in at most `most_blocks`.
inline Grid strided_grid(std::int64_t items, int threads, std::int64_t most_blocks = 1 << 16) {
  return {.blocks = std::min(divide_up(items, threads), most_blocks), .threads = threads};
}

/// Loads a kernel now. Loading it at its first launch may wait for the whole device, and so for a peer.
template <class Kernel>
cudaFuncAttributes preload(Kernel kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  return attributes;
}

/// Queues a kernel on the current device, and throws if the launch fails. An empty grid does nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream, const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &overlap;
  config.numAttrs = grid.overlaps ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

/// The same for a kernel that begins with wait_for_previous_kernel, which shortens the gap before it.
template <auto Kernel, class... Arguments>
void launch_early(Device device, Grid grid, Stream stream, const Arguments&... arguments) {
  thread_local int known_device = -1;
  thread_local bool waits = false;
  if (known_device != device.index) {
    waits = preload(Kernel).ptxVersion >= 90;  // Code compiled for older GPUs has no such instruction.
    known_device = device.index;
  }
  grid.overlaps = waits && !is_capturing(device, stream);
  launch(Kernel, grid, stream, arguments...);
}

}  // namespace gradwire::gpu
