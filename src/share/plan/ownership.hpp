#pragma once

#include <span>
#include <vector>

#include "gradwire/codec.hpp"

namespace gradwire {

/// A part of a tensor that one of several owners sums. It is never empty.
struct OwnedShard {
  std::int64_t first = 0;
  std::int64_t elements = 0;
  int owner = 0;
};

/// Lists each tensor's shards, in the order of both their elements and their owners. An owner has at most
/// one.
using Ownership = std::vector<std::vector<OwnedShard>>;

/// Cuts tensors into shards that fill a slot well at this budget, and gives all owners about equally many
/// words. The result depends on names and lengths, but not on their order.
[[nodiscard]] Ownership assign_owners(std::span<const TensorSpec> tensors, int owners, double bits);

/// The owner's shard, or an empty one.
[[nodiscard]] OwnedShard shard_of(std::span<const OwnedShard> shards, int owner);

/// The tensors, each cut down to one owner's shard.
[[nodiscard]] std::vector<TensorSpec> shards_of(std::span<const TensorSpec> tensors,
                                                const Ownership& ownership, int owner);

}  // namespace gradwire
