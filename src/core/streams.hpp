#pragma once

#include "gradwire/device.hpp"

// What the neutral code needs of CUDA's streams. cuda/ defines it.
namespace gradwire::gpu {

[[nodiscard]] int device_count();
[[nodiscard]] Stream create_stream(Device device);
void destroy_stream(Stream stream) noexcept;
[[nodiscard]] bool is_idle(Device device, Stream stream);

}  // namespace gradwire::gpu
