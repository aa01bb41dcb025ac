#pragma once

#include "gradwire/linalg/context.hpp"

#pragma GCC visibility push(default)

// Dense matrices, element by element, in any mix of layouts. An output is either the very same matrix as an
// input, or does not overlap it.
namespace gradwire::linalg {

// In float32, float64, complex64 and complex128:

[[nodiscard]] Scalar get(Context& context, ConstMatrix a, std::int64_t row, std::int64_t column);
void set(Context& context, Matrix a, std::int64_t row, std::int64_t column, Scalar value);
void fill(Context& context, Matrix a, Scalar value);
inline void clear(Context& context, Matrix a) { fill(context, a, 0); }
void copy(Context& context, ConstMatrix a, Matrix out);

/// out = a^T, or a^H. Neither works in place.
void transpose(Context& context, ConstMatrix a, Matrix out);
void adjoint(Context& context, ConstMatrix a, Matrix out);

// In float32 and float64:

enum class Unary : std::uint8_t { sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh };

enum class Binary : std::uint8_t {
  add,
  subtract,
  multiply,
  divide,
  max,             ///< NaN if either is NaN.
  where_positive,  ///< a where b > 0, and 0 elsewhere.
};

/// out = op(a), which is NaN outside op's domain. The last bits may differ between devices.
void apply(Context& context, Unary op, ConstMatrix a, Matrix out);

/// out = op(a, b), with the same bits on every device. b may also be one row or one column, which is
/// repeated.
void apply(Context& context, Binary op, ConstMatrix a, ConstMatrix b, Matrix out);
void apply(Context& context, Binary op, ConstMatrix a, double b, Matrix out);

/// With no elements the results are 0, +inf, -inf and 0. A sum is added in float64.
enum class Reduction : std::uint8_t { sum, min, max, max_magnitude };

/// Whether one NaN makes a reduction NaN, or is left out.
enum class Nans : std::uint8_t { propagate, skip };

/// `result` is one float32 or float64.
void reduce(Context& context, Reduction reduction, ConstMatrix a, View result, Nans nans = Nans::propagate);
[[nodiscard]] double reduce(Context& context, Reduction reduction, ConstMatrix a,
                            Nans nans = Nans::propagate);

/// A NaN equals every NaN, and is neither less nor greater than anything. -0 equals 0.
enum class Comparison : std::uint8_t { less, less_equal, equal, not_equal, greater_equal, greater };

/// How many elements compare so with `value`, once that is rounded to their type. `result` is one int64.
void count_if(Context& context, ConstMatrix a, Comparison comparison, double value, View result);
[[nodiscard]] std::int64_t count_if(Context& context, ConstMatrix a, Comparison comparison, double value);

[[nodiscard]] inline bool contains(Context& context, ConstMatrix a, double value) {
  return count_if(context, a, Comparison::equal, value) > 0;
}

/// Sets the single row `out` to the sums of a's columns, added in float64 from the top down, so that every
/// device gives the same bits. out must not overlap a.
void sum_columns(Context& context, ConstMatrix a, Matrix out);

}  // namespace gradwire::linalg

#pragma GCC visibility pop
