#pragma once

#include "cli/message/message.hpp"
#include "gradwire/array_file.hpp"

namespace gradwire::cli {

struct Encoded {
  Message message;
  std::int64_t deferred_tiles = 0;
};

// The two native encoders refuse an element that is not finite, or 2^127 or more in size, and name its index.

[[nodiscard]] Encoded encode_to_budget(ArrayReader& input, double bits, int threads);

/// Rounds to multiples of twice the threshold, in the smallest message that defers nothing.
[[nodiscard]] Encoded encode_to_threshold(ArrayReader& input, double threshold, int threads);

[[nodiscard]] Encoded encode_nd4j(ArrayReader& input, const nd4j::EncodeOptions& options, int threads);

/// L2 norms.
struct Norms {
  double input = 0;
  double residual = 0;
};

/// A type that holds the input less its decoded values: float64 for float64, else float32.
[[nodiscard]] DType residual_type(DType input);

/// Subtracts the decoded message from the input, and appends that to `residual` unless it is null.
[[nodiscard]] Norms take_residual(ArrayReader& input, const Message& message, ArrayWriter* residual,
                                  int threads);

}  // namespace gradwire::cli
