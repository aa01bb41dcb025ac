#pragma once

#include "share/checkpoint/snapshot.hpp"

// The work of a Sharer's save, load, state and restore. No work on the snapshot's views may be pending, and
// none is afterwards.
namespace gradwire::checkpoint {

void save(Transport& transport, const std::filesystem::path& directory, const Snapshot& snapshot,
          std::span<const std::byte> attachment);

/// What is loaded into. A load calls it before it changes anything, and an error on one rank stops all.
class Target {
 public:
  Target() = default;
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;
  virtual ~Target() = default;

  /// Throws ErrorCode::bad_message if the histories in `loaded` are impossible.
  virtual void check_histories(const Snapshot& /*loaded*/) const {}
  /// Gives zeroed residuals to a snapshot that has none, since the checkpoint has some.
  virtual void add_residuals(Snapshot& /*snapshot*/) {}
};

/// Writes into the views of `snapshot`, and replaces its budgets, usual factors and histories. The histories
/// are left empty unless the resume is exact.
[[nodiscard]] std::optional<Resumed> load(Transport& transport, const std::filesystem::path& directory,
                                          Snapshot& snapshot, Target& target);

/// Local. A rank's file in memory. Files that are restored together must have the same `steps`.
[[nodiscard]] std::vector<std::byte> state(const Transport& transport, std::int64_t steps,
                                           const Snapshot& snapshot);

struct Restored {
  Resumed resumed;
  std::int64_t steps = 0;  ///< The number that `state` was given.
};

/// Does the same as load, from files in memory.
[[nodiscard]] Restored restore(Transport& transport, std::span<const std::span<const std::byte>> states,
                               Snapshot& snapshot, Target& target);

}  // namespace gradwire::checkpoint
