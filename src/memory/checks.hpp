#pragma once

// Checks on the memory that a caller's views name.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/fail.hpp"
#include "gradwire/view.hpp"

namespace gradwire {

/// Throws unless `device` can address the view's elements. An empty view lies nowhere, and passes. The error
/// starts with the parts of `name`.
template <class... Parts>
void check_memory(ConstView view, Device device, const Parts&... name) {
  const auto refuse = [&](const auto&... why) { fail(ErrorCode::invalid_argument, name..., why...); };
  if (view.size < 0) refuse(" has size ", view.size);
  if (view.size == 0) return;
  if (view.device != device) refuse(" is on ", name_of(view.device), ", not on ", name_of(device));
  if (view.data == nullptr) refuse(" is null");
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    refuse(" is not aligned to its element size");
  }
}

inline std::uintptr_t address_of(ConstView view) { return reinterpret_cast<std::uintptr_t>(view.data); }

/// Whether two views of one device share a byte. An empty view shares none.
inline bool overlap(ConstView one, ConstView other) {
  return std::max(address_of(one), address_of(other)) <
         std::min(address_of(one) + one.bytes(), address_of(other) + other.bytes());
}

/// Refuses memory that one call would use twice, and so lose a part of. It allocates only when it is made.
class Overlaps {
 public:
  explicit Overlaps(std::size_t most_views) { places_.reserve(most_views); }

  /// `role` is "gradient" or "result".
  void refuse_among(std::span<const View> views, const char* role) {
    places_.clear();
    for (std::size_t place = 0; place < views.size(); ++place) {
      if (views[place].size > 0) places_.push_back(place);
    }
    std::ranges::sort(places_, {}, [&](std::size_t place) { return address_of(views[place]); });
    const auto found = std::ranges::adjacent_find(
        places_, [&](std::size_t one, std::size_t next) { return overlap(views[one], views[next]); });
    if (found == places_.end()) return;
    const auto [lower, higher] = std::minmax(found[0], found[1]);
    fail(ErrorCode::invalid_argument, role, "s ", lower, " and ", higher, " overlap in memory");
  }

  template <class Views>
  static void refuse_between(ConstView message, const Views& views, const char* role) {
    for (std::size_t place = 0; place < views.size(); ++place) {
      if (overlap(message, views[place])) {
        fail(ErrorCode::invalid_argument, role, " ", place, " and a message overlap in memory");
      }
    }
  }

 private:
  std::vector<std::size_t> places_;
};

}  // namespace gradwire
