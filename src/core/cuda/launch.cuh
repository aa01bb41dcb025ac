#pragma once

#include <cstddef>

#include "core/cuda/runtime.hpp"

namespace gradwire::gpu {

struct Grid {
  std::int64_t blocks = 1;
  int threads = 1;
  std::size_t shared_bytes = 0;
  /// It may start before the kernel ahead of it has ended, and must then wait for that kernel's results
  /// itself.
  bool overlaps = false;
};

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

}  // namespace gradwire::gpu
