#pragma once

#include <span>
#include <vector>

#include "share/plan/coded_tensors.hpp"

namespace gradwire {

/// A part of a tensor that one of several owners sums. It is never empty.
struct OwnedRange {
  std::int64_t first = 0;
  std::int64_t elements = 0;
  int owner = 0;
};

/// Lists each tensor's ranges, in the order of both their elements and their owners. An owner has at most
/// one.
using Ownership = std::vector<std::vector<OwnedRange>>;

/// Cuts tensors into ranges that fill a slot well at this budget, and gives all owners about equally many
/// words. Who owns what depends on names and lengths, but not on their order. Stored histories
/// rely on the result, so it is part of the checkpoint format, with the shares and slots that decide it.
[[nodiscard]] Ownership assign_owners(std::span<const CodedTensor> tensors, int owners, double bits);

/// The owner's range, or an empty one.
[[nodiscard]] OwnedRange range_of(std::span<const OwnedRange> ranges, int owner);

/// The tensors, each cut down to one owner's range.
[[nodiscard]] std::vector<CodedTensor> tensors_of(std::span<const CodedTensor> tensors,
                                                  const Ownership& ownership, int owner);

}  // namespace gradwire
