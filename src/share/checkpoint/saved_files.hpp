#pragma once

#include <filesystem>
#include <vector>

#include "share/checkpoint/format.hpp"

namespace gradwire::checkpoint {

/// The file of one of the ranks that saved.
struct SavedFile {
  int reader = 0;   ///< The rank of this job that has verified it, and alone reads it.
  Outline outline;  ///< Known to all ranks.
  // One of these two is known to the reader.
  std::filesystem::path path;
  std::span<const std::byte> memory;
  std::vector<float> usual_factors;  ///< Known to the reader. They are in the order of the file's tensors.

  /// On the reader. The file is opened anew, since one rank may have more files than descriptors.
  void read(std::int64_t offset, std::span<std::byte> target) const;
};

/// Collective. The files of the newest committed save that any rank can see, in the order of their ranks, or
/// none if there is no such save. All ranks throw if one is missing, is damaged, or does not fit `snapshot`.
[[nodiscard]] std::vector<SavedFile> find_and_verify(Transport& transport,
                                                     const std::filesystem::path& directory,
                                                     const Snapshot& snapshot);

/// Collective. The same for files in memory, of which each rank may have any. They must outlive the result.
[[nodiscard]] std::vector<SavedFile> verify_states(Transport& transport,
                                                   std::span<const std::span<const std::byte>> states,
                                                   const Snapshot& snapshot);

}  // namespace gradwire::checkpoint
