#pragma once

#include <functional>

#include "share/snapshot.hpp"

// The work of a Sharer's save, load, state and restore. No work on the snapshot's views may be pending, and
// none is afterwards.
namespace gradwire::checkpoint {

void save(Transport& transport, const std::filesystem::path& directory, const Snapshot& snapshot,
          std::span<const std::byte> attachment);

/// Writes into the views of `snapshot`, and replaces its histories, which are left empty unless the resume is
/// exact. If the checkpoint holds residuals and the snapshot does not, `make_residuals` is called first, and
/// gives it zeroed ones.
[[nodiscard]] std::optional<Resumed> load(Transport& transport, const std::filesystem::path& directory,
                                          Snapshot& snapshot, const std::function<void()>& make_residuals);

/// Local. A rank's file in memory. Those that are restored together must have the same `steps`.
[[nodiscard]] std::vector<std::byte> state(const Transport& transport, std::int64_t steps,
                                           const Snapshot& snapshot);

/// Like load.
[[nodiscard]] Resumed restore(Transport& transport, std::span<const std::span<const std::byte>> states,
                              Snapshot& snapshot, const std::function<void()>& make_residuals);

}  // namespace gradwire::checkpoint
