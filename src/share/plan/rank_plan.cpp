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
    : Routing(options.nd4j ? Routing{{.exchange = Exchange::gather, .across_nodes = Exchange::gather}}
                           : find_routing(tensors, nodes, options)),
      transport(std::move(over)),
      first_histories((route.shaped ? 2 : 1) * tensors.size()) {
  std::vector<int> apart(nodes.size());
  std::iota(apart.begin(), apart.end(), 0);
  const auto groups = group_ranks(route.exchange == Exchange::two_level ? nodes : apart);
  for (std::size_t place = 0; place < groups.size(); ++place) {
    const std::vector<int>& members = groups[place].ranks;
    const auto found = std::ranges::find(members, transport->rank());
    if (found == members.end()) continue;
    node = {members, static_cast<int>(found - members.begin())};
    across.me = static_cast<int>(place);
  }
  for (const RankGroup<int>& each : groups) across.ranks.push_back(each.ranks[node.me]);

  const bool is_divided = !division.shards.empty();
  stripes = is_divided ? division.stripes : assign_owners(coded_tensors(tensors, bits, false), 1, bits);
  shards = is_divided ? division.shards[node.me] : Ownership(tensors.size());
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    for (std::size_t part = tensor; part < shards.size(); part += tensors.size()) {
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
                       options.nd4j ? "" : place, describe_codec(as_planned(options)));
  if (route.shaped) arrangement += concat(shaped_mark, std::hex, shaping::hash_of_geometries(tensors));
}

bool RankPlan::cuts_alike(const RankPlan& other, std::size_t tensor) const {
  const auto cuts = [&](const RankPlan& plan) {
    std::vector<std::int64_t> found{static_cast<int>(plan.route.across_nodes), plan.node.size()};
    for (std::size_t part = tensor; part < plan.shards.size(); part += plan.history_starts.size() - 1) {
      for (const OwnedRange& shard : plan.shards[part]) {
        const bool sums = plan.route.across_nodes != Exchange::gather && shard.owner == plan.across.me;
        found.insert(found.end(), {plan.stripe(part).first + shard.first, shard.elements, sums ? 1 : 0});
      }
    }
    return found;
  };
  return cuts(*this) == cuts(other);
}

}  // namespace gradwire
