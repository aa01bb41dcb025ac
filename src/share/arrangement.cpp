#include "share/arrangement.hpp"

#include <numeric>

#include "core/rank_groups.hpp"
#include "encode/layout.hpp"

namespace gradwire {

Arrangement::Arrangement(std::span<const TensorSpec> tensors, std::span<const int> nodes, int rank,
                         const SharerOptions& options)
    : route(find_route(tensors, nodes, options)) {
  std::vector<int> apart(nodes.size());
  std::iota(apart.begin(), apart.end(), 0);
  const auto groups = group_ranks(route.exchange == Exchange::two_level ? nodes : apart);
  for (std::size_t place = 0; place < groups.size(); ++place) {
    const std::vector<int>& ranks = groups[place].ranks;
    const auto found = std::ranges::find(ranks, rank);
    if (found == ranks.end()) continue;
    node = {ranks, static_cast<int>(found - ranks.begin())};
    across.me = static_cast<int>(place);
  }
  for (const RankGroup<int>& group : groups) across.ranks.push_back(group.ranks[node.me]);

  lanes = deal(tensors, node.size(), options.bits);
  const int owners = route.across_nodes == Exchange::gather ? 1 : across.size();
  pieces = route.exchange == Exchange::dense ? Deal(tensors.size())
                                             : deal(pieces_of(tensors, lanes, node.me), owners, options.bits);
  legs = leg_bits(route.exchange, pieces, owners, options.bits);
  for (const std::vector<Piece>& of_tensor : pieces) {
    for (const Piece& piece : of_tensor) {
      for (int index = 0; index < native::segments_of(piece.elements); ++index) {
        state_tiles.push_back(native::tiles_of_segment(piece.elements, index));
      }
    }
    state_starts.push_back(static_cast<int>(state_tiles.size()));
  }
}

}  // namespace gradwire
