#pragma once

#include <string>

#include "gradwire/device.hpp"

namespace gradwire::cli {

/// Makes the GPU current, so that this process opens no other, and returns its PCI address. Unlike an index,
/// that means the same in processes that see different GPUs.
[[nodiscard]] std::string claim_gpu(Device gpu);

}  // namespace gradwire::cli
