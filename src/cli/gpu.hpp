#pragma once

#include <string>

#include "gradwire/device.hpp"

namespace gradwire::cli {

/// Makes the GPU current, so that this process opens no other, and returns its UUID. Unlike an index,
/// that means the same in processes that see different GPUs, or that take themselves for different hosts.
[[nodiscard]] std::string claim_gpu(Device gpu);

}  // namespace gradwire::cli
