#pragma once

#include "encode/format.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire {

/// A tensor as the exchanges see it. With shaping, each of the caller's tensors becomes two: its remainder
/// and its side.
struct CodedTensor {
  std::string name;
  std::int64_t elements = 0;
  DType dtype = DType::float32;
  double share = 1;  ///< Its bits an element over the budget.
  native::DeadZone dead_zone{};
  bool is_side = false;
  bool is_dense = false;  ///< It travels beside the messages, and has no slot in them.
};

/// The options with a number for their bits: the budget for which the route and the owners are planned.
[[nodiscard]] SharerOptions as_planned(SharerOptions options);

/// Whether the options allow shaping at some budget, and at the planned one.
[[nodiscard]] bool may_shape(const SharerOptions& options);
[[nodiscard]] bool wants_shaping(const SharerOptions& options);

/// The tensors in their order. If they are `shaped`, their sides follow in the same order. `own_bits` has
/// each tensor's budget, or is empty if all have `bits`.
[[nodiscard]] std::vector<CodedTensor> coded_tensors(std::span<const TensorSpec> tensors, double bits,
                                                     bool shaped, std::span<const double> own_bits = {});

}  // namespace gradwire
