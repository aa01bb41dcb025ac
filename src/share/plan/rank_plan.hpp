#pragma once

#include "gradwire/sharer.hpp"
#include "share/plan/route.hpp"

namespace gradwire {

/// The ranks of one node, or one rank from each node.
struct Subgroup {
  std::vector<int> ranks;
  int me = 0;  ///< This rank's place among them.

  [[nodiscard]] int size() const { return static_cast<int>(ranks.size()); }
};

/// Names a step, so that ranks that meet can tell whether they have taken the same ones.
struct StepId {
  static constexpr std::uint64_t no_group = 0;    ///< Nothing has happened yet.
  static constexpr std::uint64_t checkpoint = 1;  ///< The state is that of a checkpoint.

  std::uint64_t group = no_group;  ///< Or RankPlan::group.
  std::int64_t number = 0;

  friend bool operator==(const StepId&, const StepId&) = default;
};

/// One rank's part in the exchanges of one group of ranks, whatever the buckets. It holds no gradient data.
///
/// The ranks of a node each take a stripe of the tensors, and exchange messages for it with the ranks that
/// have the same stripe in the other nodes. Outside two_level each rank is a node, and its stripe is
/// everything.
struct RankPlan : Routing {
  /// Local. `nodes` has each rank's node, as the handshake found it.
  RankPlan(std::shared_ptr<Transport> over, std::span<const TensorSpec> tensors, std::span<const int> nodes,
           const SharerOptions& options);

  [[nodiscard]] OwnedRange stripe(std::size_t tensor) const { return range_of(stripes[tensor], node.me); }
  /// Whether this rank encodes the same segments of the tensor under both plans, and the same ones as sums.
  [[nodiscard]] bool cuts_alike(const RankPlan& other, std::size_t tensor) const;

  std::shared_ptr<Transport> transport;
  std::uint64_t group = 0;  ///< A random number that all of its ranks have.
  Subgroup node;
  Subgroup across;
  // The next three go by the coded tensors.
  Ownership stripes;  ///< How `node` divides the tensors.
  /// How `across` divides this rank's stripe, counted from its start. It is whole for gather, and dense has
  /// no shards.
  Ownership shards;
  std::vector<int> first_histories;    ///< Those of a tensor's side follow its own.
  std::vector<int> history_starts{0};  ///< Each tensor's first segment history, and last their number.
  std::vector<int> history_tiles;      ///< The number of tiles in each history's segment.
  std::string arrangement;  ///< The text by which a checkpoint recognises this plan and the options.
};

}  // namespace gradwire
