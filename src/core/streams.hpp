#pragma once

#include "gradwire/device.hpp"

// What the neutral code needs of CUDA's streams. cuda/ defines it.
namespace gradwire::gpu {

[[nodiscard]] int device_count();
/// For a new thread, which would otherwise start a context on GPU 0.
void make_current(Device device);
[[nodiscard]] Stream create_stream(Device device, bool urgent);
void destroy_stream(Stream stream) noexcept;
[[nodiscard]] bool is_idle(Device device, Stream stream);
/// Whether work on the stream is being recorded into a CUDA graph, not run.
[[nodiscard]] bool is_capturing(Device device, Stream stream);

}  // namespace gradwire::gpu
