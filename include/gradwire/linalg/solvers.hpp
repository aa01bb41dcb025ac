#pragma once

#include "gradwire/linalg/context.hpp"

#pragma GCC visibility push(default)

// Solvers in float32, float64, complex64 and complex128, in any mix of layouts. All wait for the stream. What
// is wrong with the numbers is an Outcome. A failure of cuSOLVER or LAPACK is an Error with
// ErrorCode::device, after which the outputs are unspecified. Sizes and leading dimensions are below 2^31.
namespace gradwire::linalg {

struct [[nodiscard]] Outcome {
  enum class Status : std::uint8_t {
    success,
    not_finite,     ///< The input holds inf or NaN. Nothing was changed.
    singular,       ///< The factors are complete, but U(info, info), counted from 1, is the first exact zero.
    not_converged,  ///< Nothing was changed. `info` is the library's.
    overflow,       ///< The factors hold inf or NaN, or an eigenvalue would; syev then changed nothing.
  };

  Status status = Status::success;
  std::int64_t info = 0;

  [[nodiscard]] bool ok() const { return status == Status::success; }
  friend bool operator==(const Outcome&, const Outcome&) = default;
};

/// Factors a, of any shape, as P * L * U with partial pivoting, and overwrites it with U and, under the
/// diagonal, the unit triangular L. `pivots` is min(rows, columns) elements of int64. As in LAPACK, rows are
/// counted from 1, and row i was swapped with row pivots[i - 1], for one i after the other.
Outcome getrf(Context& context, Matrix a, View pivots);

/// b = op(a)^-1 * b, given getrf's results for a square a. Singular factors give inf or NaN, and no error.
void getrs(Context& context, Op op, ConstMatrix factors, ConstView pivots, Matrix b);

/// The eigenvalues, ascending, of the symmetric or Hermitian matrix that has a's `triangle`. The rest of a
/// and the imaginary parts of its diagonal have no effect. `values` is real, of a's precision. The order is
/// at most max_syev_order.
Outcome syev(Context& context, Triangle triangle, ConstMatrix a, Vector values);

/// Also sets column j of `vectors` to the unit eigenvector of values[j]. `vectors` may overlap a.
Outcome syev(Context& context, Triangle triangle, ConstMatrix a, Vector values, Matrix vectors);

/// The scratch of 2 n^2 elements is counted in 32 bits.
inline constexpr std::int64_t max_syev_order = 32'000;

}  // namespace gradwire::linalg

#pragma GCC visibility pop
