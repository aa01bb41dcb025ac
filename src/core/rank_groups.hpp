#pragma once

// Ranks grouped by what they hold, and named in messages.

#include <algorithm>
#include <map>
#include <ranges>
#include <span>
#include <string>
#include <vector>

#include "core/fail.hpp"

namespace gradwire {

template <class Value>
struct RankGroup {
  Value value;
  std::vector<int> ranks;  ///< In rising order.
};

/// Takes a value for each rank. The groups come in the order of their first ranks.
template <class Values>
[[nodiscard]] auto group_ranks(const Values& values) {
  using Value = std::ranges::range_value_t<Values>;
  std::map<Value, std::size_t> places;
  std::vector<RankGroup<Value>> groups;
  int rank = 0;
  for (const Value& value : values) {
    const auto [place, is_new] = places.try_emplace(value, groups.size());
    if (is_new) groups.push_back({value, {}});
    groups[place->second].ranks.push_back(rank++);
  }
  return groups;
}

/// All of a group's ranks: "rank 2" or "ranks 0-3, 5".
[[nodiscard]] inline std::string name_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text.append(first > 0 ? ", " : "").append(std::to_string(ranks[first]));
    if (last > first) text.append("-").append(std::to_string(ranks[last]));
  }
  return text;
}

/// Such as "gather on ranks 0-1; dense on rank 2".
template <class Value>
[[nodiscard]] std::string describe_groups(const std::vector<RankGroup<Value>>& groups) {
  std::string text;
  for (const RankGroup<Value>& group : groups) {
    text += concat(text.empty() ? "" : "; ", group.value, " on ", name_ranks(group.ranks));
  }
  return text;
}

/// For the middle of a sentence: "rank 2" or "ranks 0, 3 and 7", in order and without repeats. A long list is
/// cut short.
[[nodiscard]] inline std::string list_ranks(std::vector<int> ranks) {
  constexpr std::size_t most_named = 8;
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t index = 0; index < ranks.size(); ++index) {
    if (index == most_named) return concat(text, " and ", ranks.size() - index, " more");
    if (index > 0) text += index + 1 == ranks.size() ? " and " : ", ";
    text += std::to_string(ranks[index]);
  }
  return text;
}

}  // namespace gradwire
