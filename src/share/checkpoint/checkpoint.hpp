#pragma once

#include <functional>

#include "share/snapshot.hpp"

// The work of Sharer::save and Sharer::load. No work on the snapshot's views may be pending, and none is
// afterwards.
namespace gradwire::checkpoint {

void save(Transport& transport, const std::filesystem::path& directory, const Snapshot& snapshot,
          std::span<const std::byte> attachment);

/// Writes into the views of `snapshot`, and replaces its histories, which are left empty unless the resume is
/// exact. If the checkpoint holds residuals and the snapshot does not, `make_residuals` is called first, and
/// gives it zeroed ones.
[[nodiscard]] std::optional<Resumed> load(Transport& transport, const std::filesystem::path& directory,
                                          Snapshot& snapshot, const std::function<void()>& make_residuals);

}  // namespace gradwire::checkpoint
