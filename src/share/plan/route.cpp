#include "share/plan/route.hpp"

#include <algorithm>
#include <numeric>

#include "core/fail.hpp"
#include "core/rank_groups.hpp"
#include "encode/layout.hpp"
#include "encode/tensors.hpp"
#include "share/plan/ownership.hpp"

namespace gradwire {
namespace {

using Tensors = std::span<const CodedTensor>;

std::int64_t framed_bytes(std::int64_t words) { return native::bytes_in(native::framed_words(words)); }

/// The most that any rank sends, if it sends each owner that owner's `out` and gives all others its own
/// `back`.
std::int64_t busiest(const std::vector<std::int64_t>& out, const std::vector<std::int64_t>& back) {
  const std::int64_t all_out = std::reduce(out.begin(), out.end());
  const auto peers = static_cast<std::int64_t>(out.size()) - 1;
  std::int64_t most = 0;
  for (std::size_t owner = 0; owner < out.size(); ++owner) {
    most = std::max(most, all_out - out[owner] + (peers * back[owner]));
  }
  return most;
}

std::vector<std::int64_t> message_bytes_by_owner(Tensors tensors, const Ownership& ownership, int owners,
                                                 double bits) {
  std::vector<std::int64_t> sizes(static_cast<std::size_t>(owners));
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    for (const OwnedRange& shard : ownership[index])
      sizes[shard.owner] += native::slot_words(shard.elements, bits * tensors[index].share);
  }
  std::ranges::transform(sizes, sizes.begin(), framed_bytes);
  return sizes;
}

std::int64_t busiest_of_legs(Tensors tensors, const Ownership& ownership, int owners, LegBits legs) {
  return busiest(message_bytes_by_owner(tensors, ownership, owners, legs.out),
                 legs.back > 0 ? message_bytes_by_owner(tensors, ownership, owners, legs.back)
                               : std::vector<std::int64_t>(owners));
}

Route flat_route(Exchange exchange, Tensors tensors, int ranks, double bits) {
  Route route{.exchange = exchange, .across_nodes = exchange};
  std::int64_t total = 0;
  if (exchange == Exchange::dense) {
    for (const CodedTensor& tensor : tensors) total += tensor.is_side ? 0 : tensor.elements;
    // Each rank's stamp is reduced with the gradients.
    route.bytes_sent = ring_bytes(total + ranks, ranks);
  } else if (exchange == Exchange::gather) {
    for (const CodedTensor& tensor : tensors)
      total += native::slot_words(tensor.elements, bits * tensor.share);
    route.bytes_sent = (ranks - 1) * framed_bytes(total);
  } else {
    const Ownership ownership = assign_owners(tensors, ranks, bits);
    route.bytes_sent =
        busiest_of_legs(tensors, ownership, ranks, leg_bits(exchange, tensors, ownership, ranks, bits));
  }
  return route;
}

Route two_level_route(Tensors tensors, int nodes, int stripes, double bits) {
  const Ownership ownership = assign_owners(tensors, stripes, bits);
  std::vector<std::int64_t> part_bytes;
  std::int64_t gather = 0;
  std::int64_t sharded = 0;
  for (int stripe = 0; stripe < stripes; ++stripe) {
    const std::vector<CodedTensor> parts = tensors_of(tensors, ownership, stripe);
    gather = std::max(gather, flat_route(Exchange::gather, parts, nodes, bits).bytes_sent);
    sharded = std::max(sharded, flat_route(Exchange::sharded, parts, nodes, bits).bytes_sent);
    std::int64_t floats = float_alignment;
    for (const CodedTensor& part : parts) floats += aligned_floats(part.elements);
    part_bytes.push_back(floats * std::int64_t{sizeof(float)});
  }
  return {.exchange = Exchange::two_level,
          .across_nodes = gather <= sharded ? Exchange::gather : Exchange::sharded,
          .bytes_sent = std::min(gather, sharded),
          .in_node_bytes = busiest(part_bytes, part_bytes)};
}

/// Among equally cheap routes it takes the first, which rounds least often.
Route cheapest(std::initializer_list<Route> routes) {
  return std::ranges::min(routes, {}, &Route::bytes_sent);
}

Route choose(Tensors tensors, std::span<const int> nodes, bool wants_two_levels, double bits) {
  const auto groups = group_ranks(nodes);
  const auto size_of_node = [](const RankGroup<int>& node) { return node.ranks.size(); };
  const std::size_t fewest = size_of_node(*std::ranges::min_element(groups, {}, size_of_node));
  const std::size_t most = size_of_node(*std::ranges::max_element(groups, {}, size_of_node));
  const bool has_two_levels = fewest == most && groups.size() > 1 && most > 1;
  const auto two = [&] {
    return two_level_route(tensors, static_cast<int>(groups.size()), static_cast<int>(most), bits);
  };
  if (has_two_levels && wants_two_levels) return two();

  const auto one = [&](Exchange exchange) {
    return flat_route(exchange, tensors, static_cast<int>(nodes.size()), bits);
  };
  Route route = cheapest({one(Exchange::dense), one(Exchange::gather), one(Exchange::sharded)});
  if (has_two_levels) return cheapest({route, two()});
  const std::string instead = concat(", so the exchange has one level: ", name_of(route.exchange));
  if (fewest != most) {
    route.notice = concat("nodes are unequal, with ", fewest, " to ", most, " ranks", instead);
  } else if (wants_two_levels) {
    route.notice = concat(groups.size() == 1 ? "there is one node" : "each node has one rank", instead);
  }
  return route;
}

}  // namespace

LegBits leg_bits(Exchange exchange, Tensors tensors, const Ownership& ownership, int owners, double bits) {
  if (exchange == Exchange::reduce_scatter) return {bits, 0};
  double allowed_bytes = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    for (const OwnedRange& shard : ownership[index])
      allowed_bytes += 3 * bits * tensors[index].share * static_cast<double>(shard.elements) / 8;
  }
  constexpr int trials = 8;
  const double ranks = std::max(owners, 8);
  for (int trial = trials;; --trial) {
    const double out =
        std::min(bits * (ranks - 1 + (1.0 * trial / trials)) / (ranks - 1), max_fixed_step_bits);
    const LegBits legs{out, std::min(1.875 * out, max_fixed_step_bits)};
    if (trial == 0 || static_cast<double>(busiest_of_legs(tensors, ownership, owners, legs)) <= allowed_bytes)
      return legs;
  }
}

std::string_view name_of(Exchange exchange) {
  switch (exchange) {
    case Exchange::automatic:
      return "auto";
    case Exchange::gather:
      return "gather";
    case Exchange::sharded:
      return "sharded";
    case Exchange::two_level:
      return "two-level";
    case Exchange::dense:
      return "dense";
    case Exchange::reduce_scatter:
      return "reduce-scatter";
  }
  return "unknown";
}

CodecOptions native_options(const SharerOptions& options) {
  return {.bits = options.bits,
          .guard = options.guard,
          .rounding = options.rounding,
          .decay = options.decay,
          .step_size = options.step_size,
          .track_dropped = options.track_dropped,
          .threads = options.threads};
}

void check_route_inputs(std::span<const TensorSpec> tensors, const SharerOptions& options) {
  check_tensors(tensors);
  check_options(native_options(options));
  if (name_of(options.exchange) == "unknown") {
    fail(ErrorCode::invalid_argument, "unknown exchange ", static_cast<int>(options.exchange));
  }
}

Route find_route(std::span<const TensorSpec> tensors, std::span<const int> nodes,
                 const SharerOptions& options) {
  const bool shaped = wants_shaping(options);
  const std::vector<CodedTensor> coded = coded_tensors(tensors, options.bits, shaped);
  Route route = options.exchange == Exchange::automatic || options.exchange == Exchange::two_level
                    ? choose(coded, nodes, options.exchange == Exchange::two_level, options.bits)
                    : flat_route(options.exchange, coded, static_cast<int>(nodes.size()), options.bits);
  route.shaped = shaped && route.exchange != Exchange::dense;
  return route;
}

Route plan_route(std::span<const TensorSpec> tensors, std::span<const int> nodes,
                 const SharerOptions& options) {
  check_route_inputs(tensors, options);
  if (nodes.empty()) fail(ErrorCode::invalid_argument, "a route needs at least 1 rank");
  if (options.nd4j) fail(ErrorCode::invalid_argument, "the nd4j codec's traffic depends on the gradients");
  return find_route(tensors, nodes, options);
}

}  // namespace gradwire
