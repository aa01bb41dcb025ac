#pragma once

#include "gradwire/sharer.hpp"
#include "share/plan/traffic.hpp"

namespace gradwire {

/// What construction decides for a whole group of ranks, and no later budget changes.
struct Routing {
  Route route;        ///< Its counts are for the planned budget, alike for all tensors.
  Division division;  ///< The dense exchange and ND4J's codec have none.
  int ranks = 1;
  double bits = 1;  ///< The planned budget.
};

[[nodiscard]] CodecOptions native_options(const SharerOptions& options);

/// It is empty if a Sharer with these options can have this budget.
[[nodiscard]] std::string why_no_budget(double bits, const SharerOptions& options);

/// Throws unless the tensors, the exchange and the native codec's options are valid.
void check_route_inputs(std::span<const TensorSpec> tensors, const SharerOptions& options);

/// For arguments that have been checked.
[[nodiscard]] Routing find_routing(std::span<const TensorSpec> tensors, std::span<const int> nodes,
                                   const SharerOptions& options);

}  // namespace gradwire
