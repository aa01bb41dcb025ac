#include <utility>

#include "linalg/operand.hpp"

namespace gradwire::linalg {
namespace {

using detail::Operand;
using detail::strided;

Operand checked_output(const Context& context, ConstMatrix a, Matrix out) {
  const Operand input(context, "apply", "a", a);
  const Operand output(context, "apply", "out", out);
  output.require_shape(a.rows, a.columns);
  output.require_same_or_apart_from(input);
  return output;
}

void run(Context& context, Binary op, ConstMatrix a, detail::Strided<const float> b, float scalar,
         Matrix out) {
  if (out.rows == 0 || out.columns == 0) return;
  if (out.layout == Layout::column_major) {
    a = a.transposed();
    out = out.transposed();
    std::swap(b.row_stride, b.column_stride);
  }
  detail::Backend::of(context).apply({op, out.rows, out.columns, strided(a), b, scalar, strided(out)});
}

}  // namespace

void apply(Context& context, Binary op, ConstMatrix a, ConstMatrix b, Matrix out) {
  const Operand output = checked_output(context, a, out);
  const Operand other(context, "apply", "b", b);
  other.require_shape(b.rows == 1 ? 1 : a.rows, b.columns == 1 ? 1 : a.columns);
  output.require_same_or_apart_from(other);
  run(context, op, a, strided(b), 0, out);
}

void apply(Context& context, Binary op, ConstMatrix a, double b, Matrix out) {
  checked_output(context, a, out);
  run(context, op, a, {}, static_cast<float>(b), out);
}

void sum_columns(Context& context, ConstMatrix a, Matrix out) {
  const Operand input(context, "sum_columns", "a", a);
  const Operand output(context, "sum_columns", "out", out);
  output.require_shape(1, a.columns);
  output.require_apart_from(input);
  if (a.columns > 0) detail::Backend::of(context).sum_columns({a.rows, a.columns, strided(a), strided(out)});
}

}  // namespace gradwire::linalg
