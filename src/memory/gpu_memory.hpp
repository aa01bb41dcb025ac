#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include "gradwire/view.hpp"

// What the neutral code needs of CUDA's memory. cuda/ defines it.
namespace gradwire::gpu {

[[nodiscard]] std::shared_ptr<void> allocate(Device device, std::size_t bytes);
[[nodiscard]] std::shared_ptr<void> allocate_pinned(Device device, std::size_t bytes);
void copy(Device device, const void* from, void* to, std::size_t bytes, Stream stream);
void zero(Device device, void* data, std::size_t bytes, Stream stream);

/// Where `data` lies. Managed and pinned memory, which the GPU `user` can address, count as its own.
[[nodiscard]] Device device_of(Device user, const void* data);

using IpcHandle = std::array<std::byte, 64>;
/// `data` is the start of an allocation.
[[nodiscard]] IpcHandle export_memory(Device device, void* data);
[[nodiscard]] std::shared_ptr<void> import_memory(Device device, const IpcHandle& handle);

}  // namespace gradwire::gpu
