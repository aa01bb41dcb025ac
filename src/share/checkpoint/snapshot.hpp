#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gradwire/sharer.hpp"

namespace gradwire {

/// All that a rank keeps of one tensor between steps. The views are float32, on the transport's device.
struct TensorSnapshot {
  std::string name;
  std::int64_t elements = 0;
  View residual;                       ///< It is empty if this rank holds no residuals.
  View dropped;                        ///< Empty unless it is tracked.
  Shard stripe;                        ///< Where this rank can drain a residual. Elsewhere it must be zero.
  std::vector<std::uint32_t> history;  ///< What chooses its step sizes. Empty is a fresh start.
  std::vector<std::uint32_t> shaping;  ///< Its scales, directions and live elements. Empty is a fresh start.
};

/// With shaping, the text of an arrangement ends in this and a hash.
inline constexpr std::string_view shaped_mark = ", shaped ";

/// A Sharer's state on one rank, as a checkpoint sees it.
struct Snapshot {
  std::string codec;  ///< "native" or "nd4j". One cannot resume from the other.
  /// Names the ranks, nodes, exchange and settings. Histories are valid only under the same text.
  std::string arrangement;
  int stripes = 1;  ///< One in so many ranks has a given element in its stripe.
  std::vector<TensorSnapshot> tensors;
  std::vector<std::uint32_t> history;  ///< What chooses a threshold for all tensors together.
};

}  // namespace gradwire
