#pragma once

#include "gradwire/sharer.hpp"
#include "share/plan/route.hpp"

namespace gradwire {

/// Some of a transport's ranks, in rising order of their nodes or within one.
struct Group {
  std::vector<int> ranks;
  int me = 0;  ///< This rank's place among them.

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
};

/// One rank's part in the exchanges of one group of ranks, whatever the buckets. It holds no gradient data.
///
/// The ranks of a node each take a stripe of the tensors, and exchange messages for it with the ranks that
/// have the same stripe in the other nodes. With one level each rank is a node, and its stripe is everything.
struct RankPlan {
  /// Local. `nodes` has each rank's node, as the handshake found it.
  RankPlan(std::shared_ptr<Transport> over, std::span<const TensorSpec> tensors, std::span<const int> nodes,
           const SharerOptions& options);

  [[nodiscard]] OwnedShard stripe(std::size_t tensor) const { return shard_of(stripes[tensor], node.me); }

  std::shared_ptr<Transport> transport;
  Route route;
  Group node;
  Group across;
  Ownership stripes;  ///< How `node` divides the tensors.
  /// How `across` divides this rank's stripe, counted from its start. It is whole for gather, and dense has
  /// no shards.
  Ownership shards;
  std::vector<int> state_starts{0};  ///< Each tensor's first segment state, and last their number.
  std::vector<int> state_tiles;      ///< The number of tiles in each state's segment.
  std::string arrangement;           ///< The text by which a checkpoint recognises this plan and the options.
};

}  // namespace gradwire
