#include "cli/paths.hpp"

#include <fmt/core.h>

#include "cli/refuse.hpp"
#include "gradwire/error.hpp"
#include "memory/file.hpp"

namespace gradwire::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view placeholder = "{rank}";

/// Empty if the path cannot be followed, which opening it will report.
fs::path resolve(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

[[noreturn]] void refuse_output(const RankPath& output, std::string_view why) {
  refuse(fmt::format("{} '{}' {}", output.flag, output.pattern, why));
}

}  // namespace

bool same_file(const fs::path& first, const fs::path& second) {
  std::error_code ignored;
  if (fs::equivalent(first, second, ignored)) return true;
  const fs::path resolved = resolve(first);
  return !resolved.empty() && resolved == resolve(second);
}

bool RankPath::varies() const { return pattern.find(placeholder) != std::string::npos; }

fs::path RankPath::of(int rank) const {
  std::string path = pattern;
  for (std::size_t at = path.find(placeholder); at != std::string::npos; at = path.find(placeholder, at)) {
    path.replace(at, placeholder.size(), std::to_string(rank));
  }
  return path;
}

void require_separate(const std::string& output, const std::string& input) {
  if (same_file(output, input)) refuse(fmt::format("the output '{}' would overwrite the input", output));
}

void require_separate_outputs(const Job& job, const RankPath& input, std::span<const RankPath> outputs) {
  for (const RankPath& output : outputs) {
    if (job.ranks() > 1 && !output.varies()) {
      refuse_output(output, fmt::format("needs {} in it, or all {} ranks would write one file", placeholder,
                                        job.ranks()));
    }
    const fs::path mine = output.of(job.rank());
    for (int rank = 0; rank < job.ranks(); ++rank) {
      if (same_file(mine, input.of(rank))) refuse_output(output, "would overwrite an input");
      for (const RankPath& other : outputs) {
        const bool itself = &other == &output && rank == job.rank();
        if (!itself && same_file(mine, other.of(rank))) {
          refuse_output(output, fmt::format("would overwrite another file of {}", other.flag));
        }
      }
    }
  }
}

void require_writable(const fs::path& path, std::int64_t bytes) {
  const StagedFile never_committed(path, bytes);
}

void require_writable_directory(const fs::path& directory, std::int64_t bytes) {
  refuse_url(directory);
  std::error_code error;
  fs::create_directories(directory, error);
  if (error) {
    throw Error(ErrorCode::io,
                fmt::format("cannot make the directory '{}': {}", directory.string(), error.message()));
  }
  // A save first removes what killed ones have left, so only an empty directory tells how much room it will
  // have.
  require_writable(directory / "checkpoint", fs::is_empty(directory, error) ? bytes : 0);
}

}  // namespace gradwire::cli
