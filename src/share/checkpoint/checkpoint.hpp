#pragma once

#include <functional>

#include "share/snapshot.hpp"

// The work of a Sharer's save, load, state and restore. No work on the snapshot's views may be pending, and
// none is afterwards.
namespace gradwire::checkpoint {

void save(Transport& transport, const std::filesystem::path& directory, const Snapshot& snapshot,
          std::span<const std::byte> attachment);

/// What a load calls before it changes anything. An error on one rank stops all.
struct Preparations {
  std::function<void()> check_histories;  ///< Those that the snapshot has been given.
  std::function<void()>
      make_residuals;  ///< Zeroed ones, if the checkpoint has some and the snapshot has none.
};

/// Writes into the views of `snapshot`, and replaces its histories, which are left empty unless the resume is
/// exact.
[[nodiscard]] std::optional<Resumed> load(Transport& transport, const std::filesystem::path& directory,
                                          Snapshot& snapshot, const Preparations& preparations);

/// Local. A rank's file in memory. Those that are restored together must have the same `steps`.
[[nodiscard]] std::vector<std::byte> state(const Transport& transport, std::int64_t steps,
                                           const Snapshot& snapshot);

struct Restored {
  Resumed resumed;
  std::int64_t steps = 0;  ///< That `state` was given.
};

/// Like load.
[[nodiscard]] Restored restore(Transport& transport, std::span<const std::span<const std::byte>> states,
                               Snapshot& snapshot, const Preparations& preparations);

}  // namespace gradwire::checkpoint
