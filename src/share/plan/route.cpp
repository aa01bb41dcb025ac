#include "share/plan/route.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/rank_groups.hpp"
#include "encode/tensors.hpp"
#include "share/plan/allotment.hpp"

namespace gradwire {
namespace {

using Tensors = std::span<const CodedTensor>;

Routing coded_routing(Exchange across, Tensors tensors, int nodes, int stripes, double bits) {
  Division division(tensors, across, nodes, stripes, bits);
  const Load load = load_of(division, tensors, bits);
  return {{.exchange = stripes > 1 ? Exchange::two_level : across,
           .across_nodes = across,
           .bytes_sent = load.bytes_sent,
           .in_node_bytes = load.in_node_bytes},
          std::move(division)};
}

Routing flat_routing(Exchange exchange, Tensors tensors, int ranks, double bits) {
  if (exchange != Exchange::dense) return coded_routing(exchange, tensors, ranks, 1, bits);
  std::int64_t total = 0;
  for (const CodedTensor& tensor : tensors) total += tensor.is_side ? 0 : tensor.elements;
  // Each rank's stamp is reduced with the gradients.
  return {{.bytes_sent = ring_bytes(total + ranks, ranks)}};
}

/// Among equally cheap routes it takes the first, which rounds least often.
Routing cheapest(std::initializer_list<Routing> routings) {
  return std::ranges::min(routings, {}, [](const Routing& routing) { return routing.route.bytes_sent; });
}

Routing choose(Tensors tensors, std::span<const int> nodes, bool wants_two_levels, double bits) {
  const auto groups = group_ranks(nodes);
  const auto size_of_node = [](const RankGroup<int>& node) { return node.ranks.size(); };
  const std::size_t fewest = size_of_node(*std::ranges::min_element(groups, {}, size_of_node));
  const std::size_t most = size_of_node(*std::ranges::max_element(groups, {}, size_of_node));
  const bool has_two_levels = fewest == most && groups.size() > 1 && most > 1;
  const auto two = [&] {
    const auto by = [&](Exchange across) {
      return coded_routing(across, tensors, static_cast<int>(groups.size()), static_cast<int>(most), bits);
    };
    return cheapest({by(Exchange::gather), by(Exchange::sharded)});
  };
  if (has_two_levels && wants_two_levels) return two();

  const auto one = [&](Exchange exchange) {
    return flat_routing(exchange, tensors, static_cast<int>(nodes.size()), bits);
  };
  Routing routing = cheapest({one(Exchange::dense), one(Exchange::gather), one(Exchange::sharded)});
  if (has_two_levels) return cheapest({routing, two()});
  Route& route = routing.route;
  const std::string instead = concat(", so the exchange has one level: ", name_of(route.exchange));
  if (fewest != most) {
    route.notice = concat("nodes are unequal, with ", fewest, " to ", most, " ranks", instead);
  } else if (wants_two_levels) {
    route.notice = concat(groups.size() == 1 ? "there is one node" : "each node has one rank", instead);
  }
  return routing;
}

}  // namespace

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
  return {.bits = as_planned(options).bits,
          .guard = options.guard,
          .rounding = options.rounding,
          .decay = options.decay,
          .step_size = options.step_size,
          .track_dropped = options.track_dropped,
          .threads = options.threads};
}

std::string why_no_budget(double bits, const SharerOptions& options) {
  if (bits == auto_bits) {
    // A decay acts on what rounding leaves, so the choice would change what is computed.
    return options.step_size || options.decay < 1 ? "bits cannot be auto with a step_size or a decay" : "";
  }
  if (bits == dense_bits) {
    return options.exchange == Exchange::reduce_scatter ? "bits cannot be dense with reduce-scatter" : "";
  }
  const double most = options.step_size ? max_fixed_step_bits : max_bits;
  if (bits >= min_bits && bits <= most) return "";
  return concat("bits must be from ", min_bits, " to ", most, ", not ", bits);
}

void check_route_inputs(std::span<const TensorSpec> tensors, const SharerOptions& options) {
  constexpr auto invalid = ErrorCode::invalid_argument;
  check_tensors(tensors);
  const bool is_budget = options.least_bits >= min_bits && options.least_bits <= max_bits;
  if (!is_budget) {
    fail(invalid, "least_bits must be from ", min_bits, " to ", max_bits, ", not ", options.least_bits);
  }
  const bool is_share = options.slack > 0 && std::isfinite(options.slack);
  if (!is_share) fail(invalid, "slack must be finite and above 0, not ", options.slack);
  if (const std::string why = why_no_budget(options.bits, options); !why.empty()) fail(invalid, why);
  check_options(native_options(options));
  if (name_of(options.exchange) == "unknown") {
    fail(invalid, "unknown exchange ", static_cast<int>(options.exchange));
  }
}

Routing find_routing(std::span<const TensorSpec> tensors, std::span<const int> nodes,
                     const SharerOptions& options) {
  const bool shaped = wants_shaping(options);
  const double bits = as_planned(options).bits;
  const auto ranks = static_cast<int>(nodes.size());
  const std::vector<CodedTensor> coded = coded_tensors(tensors, bits, shaped);
  Routing routing = options.exchange == Exchange::automatic || options.exchange == Exchange::two_level
                        ? choose(coded, nodes, options.exchange == Exchange::two_level, bits)
                        : flat_routing(options.exchange, coded, ranks, bits);
  routing.route.shaped = shaped && routing.route.exchange != Exchange::dense;
  routing.ranks = ranks;
  routing.bits = bits;
  return routing;
}

Route plan_route(std::span<const TensorSpec> tensors, std::span<const int> nodes,
                 const SharerOptions& options) {
  check_route_inputs(tensors, options);
  if (nodes.empty()) fail(ErrorCode::invalid_argument, "a route needs at least 1 rank");
  if (options.nd4j) fail(ErrorCode::invalid_argument, "the nd4j codec's traffic depends on the gradients");
  return allot(find_routing(tensors, nodes, options), tensors, Request(options, tensors.size())).route;
}

}  // namespace gradwire
