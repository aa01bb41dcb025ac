#include "share/plan/ownership.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/divide.hpp"
#include "encode/layout.hpp"

namespace gradwire {
namespace {

/// A range of few tiles spends much of its slot on a margin. So the least is 8 tiles, or as few as 2 if
/// owners would otherwise get under 8 ranges each. Under 1 bit, both bounds are divided by the budget.
std::int64_t least_range_tiles(std::span<const TensorSpec> tensors, int owners, double bits) {
  constexpr double ranges_per_owner = 8;
  std::int64_t elements = 0;
  for (const TensorSpec& tensor : tensors) elements += tensor.elements;
  const double tiles = static_cast<double>(elements) / native::tile_elements;
  const double scale = 1 / std::min(bits, 1.0);
  return static_cast<std::int64_t>(
      std::ceil(std::clamp(tiles / (ranges_per_owner * owners), 2 * scale, 8 * scale)));
}

}  // namespace

Ownership assign_owners(std::span<const TensorSpec> tensors, int owners, double bits) {
  std::vector<std::size_t> by_name(tensors.size());
  std::iota(by_name.begin(), by_name.end(), 0);
  std::ranges::sort(by_name, {},
                    [&](std::size_t index) -> const std::string& { return tensors[index].name; });
  const std::int64_t least_tiles = least_range_tiles(tensors, owners, bits);

  struct Load {
    std::int64_t words;
    int owner;
    auto operator<=>(const Load&) const = default;
  };
  std::vector<Load> loads;
  loads.reserve(static_cast<std::size_t>(owners));
  for (int owner = 0; owner < owners; ++owner) loads.push_back({0, owner});
  std::vector<std::int64_t*> words_of(loads.size());

  Ownership ownership(tensors.size());
  for (const std::size_t index : by_name) {
    const std::int64_t elements = tensors[index].elements;
    if (elements == 0) continue;
    const std::int64_t tiles = divide_up(elements, native::tile_elements);
    const std::int64_t count = std::clamp<std::int64_t>(tiles / least_tiles, 1, owners);
    // The least loaded owners get a range, and the least loaded of those the longer ones.
    std::ranges::partial_sort(loads, loads.begin() + count);
    std::vector<OwnedRange>& ranges = ownership[index];
    for (std::int64_t place = 0; place < count; ++place) {
      const std::int64_t length = ((tiles / count) + (place < tiles % count ? 1 : 0)) * native::tile_elements;
      ranges.push_back({.elements = length, .owner = loads[place].owner});
      words_of[loads[place].owner] = &loads[place].words;
    }
    std::ranges::sort(ranges, {}, &OwnedRange::owner);
    std::int64_t first = 0;
    for (OwnedRange& range : ranges) {
      range.first = first;
      range.elements = std::min(range.elements, elements - first);
      first += range.elements;
      *words_of[range.owner] += native::slot_words(range.elements, bits);
    }
  }
  return ownership;
}

OwnedRange range_of(std::span<const OwnedRange> ranges, int owner) {
  const auto found = std::ranges::find(ranges, owner, &OwnedRange::owner);
  return found != ranges.end() ? *found : OwnedRange{.owner = owner};
}

std::vector<TensorSpec> tensors_of(std::span<const TensorSpec> tensors, const Ownership& ownership,
                                   int owner) {
  std::vector<TensorSpec> parts(tensors.begin(), tensors.end());
  for (std::size_t index = 0; index < parts.size(); ++index) {
    parts[index].elements = range_of(ownership[index], owner).elements;
  }
  return parts;
}

}  // namespace gradwire
