#include "share/plan/ownership.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/divide.hpp"
#include "encode/layout.hpp"

namespace gradwire {
namespace {

/// A shard of few tiles spends much of its slot on a margin, so shards are that small only where owners would
/// otherwise be loaded unevenly. The bounds hold at 1 bit or more.
std::int64_t least_shard_tiles(std::span<const TensorSpec> tensors, int owners, double bits) {
  constexpr double shards_per_owner = 8;
  std::int64_t elements = 0;
  for (const TensorSpec& tensor : tensors) elements += tensor.elements;
  const double tiles = static_cast<double>(elements) / native::tile_elements;
  const double scale = 1 / std::min(bits, 1.0);
  return static_cast<std::int64_t>(
      std::ceil(std::clamp(tiles / (shards_per_owner * owners), 2 * scale, 8 * scale)));
}

}  // namespace

Ownership assign_owners(std::span<const TensorSpec> tensors, int owners, double bits) {
  std::vector<std::size_t> by_name(tensors.size());
  std::iota(by_name.begin(), by_name.end(), 0);
  std::ranges::sort(by_name, {},
                    [&](std::size_t index) -> const std::string& { return tensors[index].name; });
  const std::int64_t least_tiles = least_shard_tiles(tensors, owners, bits);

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
    // The least loaded owners get a shard, and the least loaded of those the longer ones.
    std::ranges::partial_sort(loads, loads.begin() + count);
    std::vector<OwnedShard>& shards = ownership[index];
    for (std::int64_t place = 0; place < count; ++place) {
      const std::int64_t length = ((tiles / count) + (place < tiles % count ? 1 : 0)) * native::tile_elements;
      shards.push_back({.elements = length, .owner = loads[place].owner});
      words_of[loads[place].owner] = &loads[place].words;
    }
    std::ranges::sort(shards, {}, &OwnedShard::owner);
    std::int64_t first = 0;
    for (OwnedShard& shard : shards) {
      shard.first = first;
      shard.elements = std::min(shard.elements, elements - first);
      first += shard.elements;
      *words_of[shard.owner] += native::slot_words(shard.elements, bits);
    }
  }
  return ownership;
}

OwnedShard shard_of(std::span<const OwnedShard> shards, int owner) {
  const auto found = std::ranges::find(shards, owner, &OwnedShard::owner);
  return found != shards.end() ? *found : OwnedShard{.owner = owner};
}

std::vector<TensorSpec> shards_of(std::span<const TensorSpec> tensors, const Ownership& ownership,
                                  int owner) {
  std::vector<TensorSpec> parts(tensors.begin(), tensors.end());
  for (std::size_t index = 0; index < parts.size(); ++index) {
    parts[index].elements = shard_of(ownership[index], owner).elements;
  }
  return parts;
}

}  // namespace gradwire
