#pragma once

#include <array>

#include "gradwire/device.hpp"

// What the start of a transport needs of NCCL and CUDA. gpu.cpp or absent.cpp defines it.
namespace gradwire::comm {

using GpuUuid = std::array<char, 16>;

/// Throws, with the reason, unless NCCL can run on the device.
void require_nccl(Device device);

[[nodiscard]] Device current_gpu();
[[nodiscard]] GpuUuid uuid_of(Device device);

}  // namespace gradwire::comm
