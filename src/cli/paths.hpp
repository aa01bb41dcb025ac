#pragma once

// The paths that a command is given, and the checks of its outputs before the work starts.

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "cli/job.hpp"

namespace gradwire::cli {

/// A file name in which each "{rank}" stands for a rank's number. Nothing else in it is special.
struct RankPath {
  std::string flag;  ///< Names it in errors.
  std::string pattern;

  [[nodiscard]] bool varies() const;
  [[nodiscard]] std::filesystem::path of(int rank) const;
};

/// Under any names. The files need not exist.
[[nodiscard]] bool same_file(const std::filesystem::path& first, const std::filesystem::path& second);

/// Throws if the two are the same file.
void require_separate(const std::string& output, const std::string& input);

/// Local. Throws if one of this rank's outputs is also some rank's input, or another output of any rank,
/// under any name.
void require_separate_outputs(const Job& job, const RankPath& input, std::span<const RankPath> outputs);

/// Throws unless a file of `bytes` can be written there. It leaves none.
void require_writable(const std::filesystem::path& path, std::int64_t bytes = 0);

/// Local. Makes the directory if need be, and throws unless a file of `bytes` can be written in it.
void require_writable_directory(const std::filesystem::path& directory, std::int64_t bytes);

}  // namespace gradwire::cli
