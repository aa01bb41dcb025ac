#include <cmath>

#include "linalg/arguments.hpp"

namespace gradwire::linalg {
namespace {

using detail::Arguments;
using detail::FoldCall;
using detail::MapCall;
using detail::Operand;
using detail::Types;

bool is_same_matrix(ConstMatrix one, ConstMatrix other) {
  const detail::Lines first = detail::rows_of(one);
  const detail::Lines second = detail::rows_of(other);
  return first.data == second.data && first.line_stride == second.line_stride && first.step == second.step;
}

/// Returns out's operand.
Operand check_map(Arguments& arguments, ConstMatrix a, Matrix out) {
  const Operand input = arguments.check("a", a);
  const Operand output = arguments.check("out", out);
  output.require_shape(a.rows, a.columns);
  if (!is_same_matrix(a, out)) output.require_apart_from(input);
  return output;
}

void copy_transposed(Context& context, const char* routine, ConstMatrix a, Matrix out, bool conjugate) {
  Arguments arguments(context, routine, Types::real_or_complex);
  const Operand input = arguments.check("a", a);
  const Operand output = arguments.check("out", out);
  output.require_shape(a.columns, a.rows);
  output.require_apart_from(input);
  arguments.engine().copy(a.transposed(), out, {.conjugate = conjugate});
}

/// Each comparison is one interval, so a kernel needs only two tests for an element.
template <class T>
detail::Interval interval_of(Comparison comparison, T value) {
  constexpr T inf = std::numeric_limits<T>::infinity();
  constexpr detail::Interval nothing{inf, -inf};
  const bool differs = comparison == Comparison::not_equal;
  if (std::isnan(value)) {
    if (comparison == Comparison::less || comparison == Comparison::greater) return nothing;
    return {-inf, inf, !differs};
  }
  switch (comparison) {
    case Comparison::less:
      return value == -inf ? nothing : detail::Interval{-inf, std::nextafter(value, -inf)};
    case Comparison::less_equal:
      return {-inf, value};
    case Comparison::greater_equal:
      return {value, inf};
    case Comparison::greater:
      return value == inf ? nothing : detail::Interval{std::nextafter(value, inf), inf};
    default:
      return {value, value, differs};
  }
}

}  // namespace

Scalar get(Context& context, ConstMatrix a, std::int64_t row, std::int64_t column) {
  Arguments arguments(context, "get", Types::real_or_complex);
  arguments.check("a", a);
  return arguments.engine().read(a.block(row, column, 1, 1).storage.slice(0, 1));
}

void set(Context& context, Matrix a, std::int64_t row, std::int64_t column, Scalar value) {
  Arguments arguments(context, "set", Types::real_or_complex);
  arguments.check("a", a);
  arguments.check("value", value);
  arguments.engine().fill(a.block(row, column, 1, 1), value);
}

void fill(Context& context, Matrix a, Scalar value) {
  Arguments arguments(context, "fill", Types::real_or_complex);
  arguments.check("a", a);
  arguments.check("value", value);
  arguments.engine().fill(a, value);
}

void copy(Context& context, ConstMatrix a, Matrix out) {
  Arguments arguments(context, "copy", Types::real_or_complex);
  check_map(arguments, a, out);
  arguments.engine().copy(a, out);
}

void transpose(Context& context, ConstMatrix a, Matrix out) {
  copy_transposed(context, "transpose", a, out, false);
}

void adjoint(Context& context, ConstMatrix a, Matrix out) {
  copy_transposed(context, "adjoint", a, out, true);
}

void apply(Context& context, Unary op, ConstMatrix a, Matrix out) {
  Arguments arguments(context, "apply", Types::real);
  arguments.check_choice("op", op, Unary::atanh);
  check_map(arguments, a, out);
  arguments.engine().map({.kind = MapCall::Kind::unary, .unary = op}, a, {}, out);
}

void apply(Context& context, Binary op, ConstMatrix a, ConstMatrix b, Matrix out) {
  Arguments arguments(context, "apply", Types::real);
  arguments.check_choice("op", op, Binary::where_positive);
  const Operand output = check_map(arguments, a, out);
  const Operand other = arguments.check("b", b);
  other.require_shape(b.rows == 1 ? 1 : a.rows, b.columns == 1 ? 1 : a.columns);
  if (!is_same_matrix(b, out)) output.require_apart_from(other);
  arguments.engine().map({.kind = MapCall::Kind::binary, .binary = op}, a, b, out);
}

void apply(Context& context, Binary op, ConstMatrix a, double b, Matrix out) {
  Arguments arguments(context, "apply", Types::real);
  arguments.check_choice("op", op, Binary::where_positive);
  check_map(arguments, a, out);
  arguments.engine().map({.kind = MapCall::Kind::binary, .binary = op, .scalar = b}, a, {}, out);
}

void reduce(Context& context, Reduction reduction, ConstMatrix a, View result, Nans nans) {
  static_assert(static_cast<int>(Reduction::max_magnitude) ==
                static_cast<int>(FoldCall::Kind::max_magnitude));
  Arguments arguments(context, "reduce", Types::real);
  arguments.check_choice("reduction", reduction, Reduction::max_magnitude);
  const Operand input = arguments.check("a", a);
  const DType dtype = result.dtype == DType::float32 ? DType::float32 : DType::float64;
  arguments.check("result", result, dtype, 1).require_apart_from(input);
  arguments.engine().fold({.kind = static_cast<FoldCall::Kind>(reduction), .skip_nans = nans == Nans::skip},
                          a, result);
}

double reduce(Context& context, Reduction reduction, ConstMatrix a, Nans nans) {
  detail::Engine& engine = detail::Engine::of(context);
  reduce(context, reduction, a, engine.answer<double>(), nans);
  return engine.wait_for_answer<double>();
}

void count_if(Context& context, ConstMatrix a, Comparison comparison, double value, View result) {
  Arguments arguments(context, "count_if", Types::real);
  arguments.check_choice("comparison", comparison, Comparison::greater);
  const Operand input = arguments.check("a", a);
  arguments.check("result", result, DType::int64, 1).require_apart_from(input);
  const detail::Interval counted = arguments.dtype() == DType::float32
                                       ? interval_of(comparison, static_cast<float>(value))
                                       : interval_of(comparison, value);
  arguments.engine().fold({.kind = FoldCall::Kind::count, .counted = counted}, a, result);
}

std::int64_t count_if(Context& context, ConstMatrix a, Comparison comparison, double value) {
  const detail::Engine& engine = detail::Engine::of(context);
  count_if(context, a, comparison, value, engine.answer<std::int64_t>());
  return engine.wait_for_answer<std::int64_t>();
}

void sum_columns(Context& context, ConstMatrix a, Matrix out) {
  Arguments arguments(context, "sum_columns", Types::real);
  const Operand input = arguments.check("a", a);
  const Operand output = arguments.check("out", out);
  output.require_shape(1, a.columns);
  output.require_apart_from(input);
  if (a.columns == 0) return;
  arguments.engine().kernels->sum_columns(
      {arguments.dtype(), {a.rows, a.columns}, detail::rows_of(a), detail::rows_of(out)});
}

}  // namespace gradwire::linalg
