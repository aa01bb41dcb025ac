#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/buffer.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire {

/// The budget that all tensors share. Its fields are stored in this order.
struct SavedBudget {
  double first_bits = 0;  ///< SharerOptions::bits.
  double bits = 0;
  std::int64_t automatic = 0;
  std::int64_t measuring = 0;
  double seconds_per_byte = 0;   ///< The link's speed when `bits` was chosen.
  double link_seconds = 0;       ///< What a step's transfers usually take.
  std::int64_t dense_steps = 0;  ///< How far the residuals have drained.
  std::int64_t next_review = 0;  ///< The count of a segment's steps at which the needs are looked at.
};

/// All that a rank keeps of one tensor between steps. The views are float32. Those of one kind are on one
/// device.
struct TensorSnapshot {
  std::string name;
  std::int64_t elements = 0;
  View residual;                       ///< It is empty if this rank holds no residuals.
  View dropped;                        ///< Empty unless it is tracked.
  Shard stripe;                        ///< Where this rank can drain a residual. Elsewhere it must be zero.
  std::vector<std::uint32_t> history;  ///< What chooses its step sizes. Empty is a fresh start.
  std::vector<std::uint32_t> shaping;  ///< Its scales, directions and live elements. Empty is a fresh start.
  double own_bits = 0;                 ///< See Request.
  double need = 0;
  float usual_factor = 0;  ///< The residual and `dropped` count at this factor. It is 0 if none is known.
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
  std::vector<std::uint32_t> history;    ///< What chooses a threshold for all tensors together.
  std::optional<SavedBudget> budget;     ///< The dense exchange and ND4J's codec have none.
  std::shared_ptr<const Buffer> memory;  ///< It holds the residuals if they are a copy.
};

}  // namespace gradwire
