#pragma once

#include <span>
#include <string>

#include "cli/bench/element_ops.hpp"

namespace gradwire::cli::bench {

/// One rank's account of one exchange.
struct Account {
  Digest gradient;
  Digest owed_before;  ///< The residual.
  Digest owed_after;
  Digest result;
  double dropped_squares = 0;  ///< What the guard took in this step.
};

/// What an exchange promises.
struct Promise {
  DType dtype = DType::float32;
  double bits = 32;             ///< The budget, which bounds the residual.
  bool sum = false;             ///< Results are the sum over ranks, not the mean.
  bool scattered = false;       ///< Each rank has a part of the result, not all of it.
  bool equal_replicas = false;  ///< Bit for bit.
};

/// The residuals' L2 norm over the gradients', each taken over all ranks.
[[nodiscard]] double residual_ratio(std::span<const Account> ranks);

/// Which promise the ranks' accounts break, or nothing. The bound on the residual is for
/// Gradients::heavy_tailed.
[[nodiscard]] std::string find_fault(std::span<const Account> ranks, const Promise& promise);

}  // namespace gradwire::cli::bench
