#pragma once

#include "gradwire/sharer.hpp"
#include "share/route.hpp"

namespace gradwire {

/// Some of a transport's ranks, in rising order of their nodes or within one.
struct Group {
  std::vector<int> ranks;
  int me = 0;  ///< This rank's place among them.

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
};

/// One rank's part in a route. It holds for the Sharer's life, whatever the buckets.
///
/// The ranks of a node each take a lane of the tensors, and exchange messages for it with the ranks that have
/// the same lane in the other nodes. With one level, each rank is a node, and its lane is everything.
struct Arrangement {
  Arrangement(std::span<const TensorSpec> tensors, std::span<const int> nodes, int rank,
              const SharerOptions& options);

  [[nodiscard]] Piece lane(std::size_t tensor) const { return piece_of(lanes[tensor], node.me); }

  Route route;
  Group node;
  Group across;
  Deal lanes;      ///< Among `node`.
  Deal pieces;     ///< Of this rank's lane, from its start, among `across`. Whole for gather; none for dense.
  LegBits legs{};  ///< Of sharded and reduce_scatter.
  std::vector<int> state_starts{0};  ///< Each tensor's first segment state, and last their number.
  std::vector<int> state_tiles;      ///< The tiles of each state's segment.
};

}  // namespace gradwire
