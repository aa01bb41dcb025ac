#pragma once

#include "cli/bench/machine.hpp"

namespace gradwire::cli::bench {

/// cub::DeviceSelect and thrust::copy_if.
[[nodiscard]] std::vector<std::unique_ptr<Baseline>> make_cuda_baselines(Machine& machine);

}  // namespace gradwire::cli::bench
