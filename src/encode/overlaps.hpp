#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/fail.hpp"
#include "gradwire/view.hpp"

namespace gradwire {

/// Refuses memory that one call would use twice, and so lose a part of. It allocates only when it is made.
class Overlaps {
 public:
  explicit Overlaps(std::size_t most_views) { ranges_.reserve(most_views); }

  /// `role` is "gradient" or "result".
  void refuse_among(std::span<const View> views, const char* role) {
    ranges_.clear();
    for (std::size_t place = 0; place < views.size(); ++place) {
      if (views[place].size > 0) ranges_.push_back(range_of(views[place], place));
    }
    std::ranges::sort(ranges_, {}, &Range::first);
    const auto found = std::ranges::adjacent_find(ranges_, meet);
    if (found == ranges_.end()) return;
    const auto [lower, higher] = std::minmax(found[0].place, found[1].place);
    fail(ErrorCode::invalid_argument, role, "s ", lower, " and ", higher, " overlap in memory");
  }

  template <class Views>
  static void refuse_between(ConstView message, const Views& views, const char* role) {
    for (std::size_t place = 0; place < views.size(); ++place) {
      if (views[place].size > 0 && meet(range_of(message, 0), range_of(views[place], place))) {
        fail(ErrorCode::invalid_argument, role, " ", place, " and a message overlap in memory");
      }
    }
  }

 private:
  struct Range {
    std::uintptr_t first;
    std::uintptr_t end;
    std::size_t place;
  };

  static Range range_of(ConstView view, std::size_t place) {
    const auto first = reinterpret_cast<std::uintptr_t>(view.data);
    return {first, first + view.bytes(), place};
  }

  static bool meet(const Range& one, const Range& other) {
    return one.first < other.end && other.first < one.end;
  }

  std::vector<Range> ranges_;
};

}  // namespace gradwire
