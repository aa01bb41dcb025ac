#pragma once

#include <array>

#include "gradwire/nccl.hpp"

// What the start of a transport needs of NCCL and CUDA. Without them, absent.cpp defines it.
namespace gradwire::comm {

using GpuUuid = std::array<char, 16>;

/// Throws, with the reason, unless NCCL can run on the device.
void require_nccl(Device device);

[[nodiscard]] Device current_gpu();
[[nodiscard]] GpuUuid uuid_of(Device device);

/// nccl_transport, for a rank whose machine is called `host`.
[[nodiscard]] std::shared_ptr<Transport> connect_nccl(const NcclId& id, int rank, int ranks,
                                                      TransportOptions options, const std::string& host);

}  // namespace gradwire::comm
