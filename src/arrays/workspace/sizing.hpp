#pragma once

#include "gradwire/workspace.hpp"

// The rules for a workspace's size. All sizes are multiples of Buffer::alignment.
namespace gradwire::sizing {

/// Throws if the options contradict each other or the device.
void check(const WorkspaceOptions& options, Device device);

/// Throws if no workspace could hold it.
[[nodiscard]] std::size_t request_bytes(ScratchSpec spec);

/// How many blocks the capacity is cut into.
[[nodiscard]] std::size_t blocks(const WorkspaceOptions& options);

[[nodiscard]] std::size_t largest_block(const WorkspaceOptions& options);
[[nodiscard]] std::size_t initial_block(const WorkspaceOptions& options);

/// The block for cycles of `peak` bytes, where it is `block` now. It is never smaller than that.
[[nodiscard]] std::size_t learned_block(const WorkspaceOptions& options, std::size_t block, std::size_t peak);

}  // namespace gradwire::sizing
