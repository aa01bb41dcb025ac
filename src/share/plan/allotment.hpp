#pragma once

#include "share/plan/route.hpp"

// How a budget becomes each tensor's bits. All ranks compute the same from the same request.
namespace gradwire {

struct Request {
  /// What a Sharer with these options starts with.
  Request(const SharerOptions& options, std::size_t tensors);

  double bits;                ///< A number or dense_bits, for the tensors without their own.
  std::vector<double> own;    ///< For each tensor, the budget that set_bits gave it by name, or 0.
  std::vector<double> needs;  ///< For each tensor, the most bits that it has a use for, or 0 for any number.
  bool rebalances;
};

/// What the exchangers are made for.
struct Allotment {
  std::vector<double> tensor_bits;
  double bits = 1;  ///< The shares of `coded` are of this budget.
  std::vector<CodedTensor> coded;
  Route route;
  bool relayed = false;          ///< See Load.
  std::int64_t dense_bytes = 0;  ///< The size of the gradients that travel dense.
};

/// If the request rebalances, the tensors without a budget of their own share one:
///
/// - All give up to a quarter of their bits, if that makes up for the small ones, whose slots have a least
///   size.
/// - None gets more than it needs, and the others get more for as long as the busiest rank sends no more.
[[nodiscard]] Allotment allot(const Routing& routing, std::span<const TensorSpec> tensors,
                              const Request& request);

}  // namespace gradwire
