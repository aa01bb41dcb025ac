#pragma once

#include "cli/bench/machine.hpp"

namespace gradwire::cli::bench {

/// cub::DeviceSelect and thrust::copy_if.
[[nodiscard]] std::vector<std::unique_ptr<Peer>> make_cuda_peers(Machine& machine);

}  // namespace gradwire::cli::bench
