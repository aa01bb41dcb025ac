#pragma once

#include <span>
#include <vector>

#include "gradwire/codec.hpp"

namespace gradwire {

/// A part of a tensor that one of several owners sums. It is never empty.
struct Piece {
  std::int64_t first = 0;
  std::int64_t elements = 0;
  int owner = 0;
};

/// For each tensor its pieces, in the order of both their elements and their owners. An owner has at most
/// one.
using Deal = std::vector<std::vector<Piece>>;

/// Cuts tensors into pieces that fill a slot well at this budget, and gives all owners about equally many
/// words. The deal depends on names and lengths, but not on their order.
[[nodiscard]] Deal deal(std::span<const TensorSpec> tensors, int owners, double bits);

/// The owner's piece, or an empty one.
[[nodiscard]] Piece piece_of(std::span<const Piece> pieces, int owner);

/// The tensors, each cut down to one owner's piece.
[[nodiscard]] std::vector<TensorSpec> pieces_of(std::span<const TensorSpec> tensors, const Deal& dealt,
                                                int owner);

}  // namespace gradwire
