#include "share/plan/rank_plan.hpp"

#include <numeric>

#include "core/fail.hpp"
#include "core/rank_groups.hpp"
#include "encode/layout.hpp"
#include "share/plan/handshake.hpp"

namespace gradwire {

RankPlan::RankPlan(std::shared_ptr<Transport> over, std::span<const TensorSpec> tensors,
                   std::span<const int> nodes, const SharerOptions& options)
    : transport(std::move(over)),
      route(options.nd4j ? Route{.exchange = Exchange::gather, .across_nodes = Exchange::gather}
                         : find_route(tensors, nodes, options)) {
  std::vector<int> apart(nodes.size());
  std::iota(apart.begin(), apart.end(), 0);
  const auto groups = group_ranks(route.exchange == Exchange::two_level ? nodes : apart);
  for (std::size_t place = 0; place < groups.size(); ++place) {
    const std::vector<int>& ranks = groups[place].ranks;
    const auto found = std::ranges::find(ranks, transport->rank());
    if (found == ranks.end()) continue;
    node = {ranks, static_cast<int>(found - ranks.begin())};
    across.me = static_cast<int>(place);
  }
  for (const RankGroup<int>& group : groups) across.ranks.push_back(group.ranks[node.me]);

  stripes = assign_owners(tensors, node.size(), options.bits);
  const int owners = route.across_nodes == Exchange::gather ? 1 : across.size();
  shards = route.exchange == Exchange::dense
               ? Ownership(tensors.size())
               : assign_owners(tensors_of(tensors, stripes, node.me), owners, options.bits);
  for (const std::vector<OwnedRange>& of_tensor : shards) {
    for (const OwnedRange& shard : of_tensor) {
      for (int index = 0; index < native::segments_of(shard.elements); ++index) {
        history_tiles.push_back(native::tiles_of_segment(shard.elements, index));
      }
    }
    history_starts.push_back(static_cast<int>(history_tiles.size()));
  }

  // These words are part of the checkpoint format, which calls a stripe a lane.
  const std::string place = concat("lane ", node.me, " of ", node.size(), " in node ", across.me, ", ",
                                   name_of(route.exchange), " by ", name_of(route.across_nodes), ", ");
  arrangement = concat("rank ", transport->rank(), " of ", transport->ranks(), ", ",
                       options.nd4j ? "" : place, describe_codec(options));
}

}  // namespace gradwire
