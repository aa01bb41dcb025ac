#include "share/plan/rank_plan.hpp"

#include <numeric>

#include "core/fail.hpp"
#include "core/rank_groups.hpp"
#include "encode/layout.hpp"
#include "share/checkpoint/snapshot.hpp"
#include "share/plan/handshake.hpp"
#include "share/shaping/geometry.hpp"

namespace gradwire {

RankPlan::RankPlan(std::shared_ptr<Transport> over, std::span<const TensorSpec> tensors,
                   std::span<const int> nodes, const SharerOptions& options)
    : transport(std::move(over)),
      route(options.nd4j ? Route{.exchange = Exchange::gather, .across_nodes = Exchange::gather}
                         : find_route(tensors, nodes, options)),
      coded(coded_tensors(tensors, options.bits, route.shaped)),
      first_histories(coded.size()) {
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

  stripes = assign_owners(coded, node.size(), options.bits);
  const int owners = route.across_nodes == Exchange::gather ? 1 : across.size();
  shards = route.exchange == Exchange::dense
               ? Ownership(tensors.size())
               : assign_owners(tensors_of(coded, stripes, node.me), owners, options.bits);
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    for (std::size_t part = tensor; part < coded.size(); part += tensors.size()) {
      first_histories[part] = static_cast<int>(history_tiles.size());
      for (const OwnedRange& shard : shards[part]) {
        for (int index = 0; index < native::segments_of(shard.elements); ++index) {
          history_tiles.push_back(native::tiles_of_segment(shard.elements, index));
        }
      }
    }
    history_starts.push_back(static_cast<int>(history_tiles.size()));
  }

  // These words are part of the checkpoint format, which calls a stripe a lane.
  const std::string place = concat("lane ", node.me, " of ", node.size(), " in node ", across.me, ", ",
                                   name_of(route.exchange), " by ", name_of(route.across_nodes), ", ");
  arrangement = concat("rank ", transport->rank(), " of ", transport->ranks(), ", ",
                       options.nd4j ? "" : place, describe_codec(options));
  if (route.shaped) arrangement += concat(shaped_mark, std::hex, shaping::hash_of_geometries(tensors));
}

}  // namespace gradwire
