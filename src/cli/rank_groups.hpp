#pragma once

#include <span>
#include <string>
#include <vector>

namespace gradwire::cli {

/// The ranks that gave one text.
struct RankGroup {
  std::string text;
  std::vector<int> ranks;

  /// "rank 1" or "ranks 0, 2-5".
  [[nodiscard]] std::string label() const;
};

/// Groups one text per rank, in order of first appearance. Empty texts are left out.
[[nodiscard]] std::vector<RankGroup> group_ranks(std::span<const std::string> texts);

}  // namespace gradwire::cli
