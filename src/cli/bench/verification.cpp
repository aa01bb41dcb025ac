#include "cli/bench/verification.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace gradwire::cli::bench {
namespace {

/// An exchange that sent nothing would obey the conservation law, but hold back sqrt(steps) gradients. This
/// is about twice what the codec holds back in the steady state.
double residual_bound(double bits) { return 2.5 / std::min(bits, std::sqrt(bits)); }

/// What rounding may add to a projection: 8 times the type's precision, for each rank's addition.
double rounding_error(DType dtype, double ranks, double squares) {
  return (dtype == DType::float32 ? 0x1p-21 : 0x1p-6) * std::sqrt(ranks * squares);
}

}  // namespace

double residual_ratio(std::span<const Account> ranks) {
  double owed = 0;
  double given = 0;
  for (const Account& rank : ranks) {
    owed += rank.owed_after.squares;
    given += rank.gradient.squares;
  }
  return std::sqrt(owed / given);
}

std::string find_fault(std::span<const Account> ranks, const Promise& promise) {
  const auto count = static_cast<double>(ranks.size());
  const double scale = promise.sum ? 1 : 1 / count;
  double due = 0;
  double squares = 0;
  double dropped = 0;
  Digest parts;
  for (const Account& rank : ranks) {
    due += scale * (rank.gradient.projection + rank.owed_before.projection - rank.owed_after.projection);
    squares += rank.gradient.squares + rank.owed_before.squares + rank.owed_after.squares;
    dropped += rank.dropped_squares;
    parts.join(rank.result);
  }
  const double allowed = scale * (rounding_error(promise.dtype, count, squares) + (4 * std::sqrt(dropped)));
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const Digest& result = promise.scattered ? parts : ranks[rank].result;
    if (promise.equal_replicas && result.hash != ranks[0].result.hash) {
      return fmt::format("the results of ranks 0 and {} differ", rank);
    }
    const double error = std::abs(result.projection - due);
    if (!std::isfinite(error) || error > allowed) {
      return fmt::format(
          "result and residuals do not add up to the gradients: off by {:.3g}, not under {:.3g}", error,
          allowed);
    }
  }
  if (parts.squares == 0) return "the result is all zeros";
  if (const double ratio = residual_ratio(ranks); ratio > residual_bound(promise.bits)) {
    return fmt::format("the residual has grown to {:.3g} times the gradient", ratio);
  }
  return {};
}

}  // namespace gradwire::cli::bench
