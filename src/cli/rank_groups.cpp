#include "cli/rank_groups.hpp"

#include <algorithm>

namespace gradwire::cli {

std::string RankGroup::label() const {
  std::string result = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (first > 0) result += ", ";
    result += std::to_string(ranks[first]);
    if (last > first) result.append("-").append(std::to_string(ranks[last]));
    first = last + 1;
  }
  return result;
}

std::vector<RankGroup> group_ranks(std::span<const std::string> texts) {
  std::vector<RankGroup> groups;
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    if (texts[rank].empty()) continue;
    auto group = std::ranges::find(groups, texts[rank], &RankGroup::text);
    if (group == groups.end()) group = groups.insert(group, {texts[rank], {}});
    group->ranks.push_back(static_cast<int>(rank));
  }
  return groups;
}

}  // namespace gradwire::cli
