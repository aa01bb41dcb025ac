#include "share/plan/ownership.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "core/divide.hpp"
#include "encode/layout.hpp"

namespace gradwire {
namespace {

/// How a tensor is cut: into `count` ranges, which are whole multiples of `grain` elements.
struct Cut {
  std::int64_t grain;
  std::int64_t count;
};

/// `load` is the number of elements that each owner gets of all tensors.
Cut cut_of(const CodedTensor& tensor, double load, int owners, double bits) {
  const auto cut = [&](std::int64_t grain, double wanted) {
    const std::int64_t most = std::min<std::int64_t>(divide_up(tensor.elements, grain), owners);
    return Cut{grain, std::clamp<std::int64_t>(static_cast<std::int64_t>(wanted), 1, most)};
  };
  if (tensor.is_side && tensor.elements <= native::max_raw_elements) {
    // It travels as float32, and is spread so that it adds about a 32nd to an owner's bits.
    return cut(4, 1 + (32 * 32 * static_cast<double>(tensor.elements) / (load * bits)));
  }
  // A range of few tiles spends much of its slot on a margin. So the least is 8 tiles, or as few as 2 if
  // owners would otherwise get under 8 ranges each. Under 1 bit, both bounds are divided by the budget.
  constexpr double ranges_per_owner = 8;
  const double scale = 1 / std::min(bits, 1.0);
  const double least_tiles =
      std::ceil(std::clamp(load / native::tile_elements / ranges_per_owner, 2 * scale, 8 * scale));
  // A tensor with a larger share of the budget fills a slot with fewer tiles.
  const auto tiles = static_cast<double>(divide_up(tensor.elements, native::tile_elements));
  return cut(native::tile_elements, tiles * std::max(tensor.share, 1.0) / least_tiles);
}

}  // namespace

Ownership assign_owners(std::span<const CodedTensor> tensors, int owners, double bits) {
  std::vector<std::size_t> by_name(tensors.size());
  std::iota(by_name.begin(), by_name.end(), 0);
  std::ranges::sort(by_name, {},
                    [&](std::size_t index) { return std::tie(tensors[index].name, tensors[index].is_side); });
  std::int64_t all_elements = 0;
  for (const CodedTensor& tensor : tensors) all_elements += tensor.is_side ? 0 : tensor.elements;
  const double load = std::max(static_cast<double>(all_elements) / owners, 1.0);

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
    const auto [grain, count] = cut_of(tensors[index], load, owners, bits);
    const std::int64_t grains = divide_up(elements, grain);
    // The least loaded owners get a range, and the least loaded of those the longer ones.
    std::ranges::partial_sort(loads, loads.begin() + count);
    std::vector<OwnedRange>& ranges = ownership[index];
    for (std::int64_t place = 0; place < count; ++place) {
      const std::int64_t length = ((grains / count) + (place < grains % count ? 1 : 0)) * grain;
      ranges.push_back({.elements = length, .owner = loads[place].owner});
      words_of[loads[place].owner] = &loads[place].words;
    }
    std::ranges::sort(ranges, {}, &OwnedRange::owner);
    std::int64_t first = 0;
    for (OwnedRange& range : ranges) {
      range.first = first;
      range.elements = std::min(range.elements, elements - first);
      first += range.elements;
      *words_of[range.owner] += native::slot_words(range.elements, bits * tensors[index].share);
    }
  }
  return ownership;
}

OwnedRange range_of(std::span<const OwnedRange> ranges, int owner) {
  const auto found = std::ranges::find(ranges, owner, &OwnedRange::owner);
  return found != ranges.end() ? *found : OwnedRange{.owner = owner};
}

std::vector<CodedTensor> tensors_of(std::span<const CodedTensor> tensors, const Ownership& ownership,
                                    int owner) {
  std::vector<CodedTensor> parts(tensors.begin(), tensors.end());
  for (std::size_t index = 0; index < parts.size(); ++index) {
    parts[index].elements = range_of(ownership[index], owner).elements;
  }
  return parts;
}

}  // namespace gradwire
