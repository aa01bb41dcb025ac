#include "linalg/operand.hpp"

namespace gradwire::linalg {
namespace {

detail::GemmInput input_of(ConstMatrix matrix) {
  return {matrix.storage.as<float>(), static_cast<int>(matrix.leading), matrix.layout == Layout::row_major};
}

detail::GemmCall column_major_call(double alpha, ConstMatrix a, ConstMatrix b, double beta, Matrix c) {
  return {.m = static_cast<int>(c.rows),
          .n = static_cast<int>(c.columns),
          .k = static_cast<int>(a.columns),
          .alpha = static_cast<float>(alpha),
          .a = input_of(a),
          .b = input_of(b),
          .beta = static_cast<float>(beta),
          .c = c.storage.as<float>(),
          .c_leading = static_cast<int>(c.leading)};
}

}  // namespace

void gemm(Context& context, double alpha, ConstMatrix a, ConstMatrix b, double beta, Matrix c) {
  const detail::Operand left(context, "gemm", "a", a);
  const detail::Operand right(context, "gemm", "b", b);
  const detail::Operand result(context, "gemm", "c", c);
  right.require_shape(a.columns, b.columns);
  result.require_shape(a.rows, b.columns);
  result.require_apart_from(left);
  result.require_apart_from(right);
  for (const detail::Operand* operand : {&left, &right, &result}) operand->require_int_sizes();

  if (c.rows == 0 || c.columns == 0) return;
  if (a.columns == 0) {
    // The inputs may be null, which BLAS does not promise to accept. A beta of 0 must clear NaN too.
    apply(context, beta == 0 ? Binary::where_positive : Binary::multiply, c, beta, c);
  } else if (c.layout == Layout::column_major) {
    detail::Backend::of(context).gemm(column_major_call(alpha, a, b, beta, c));
  } else {
    detail::Backend::of(context).gemm(
        column_major_call(alpha, b.transposed(), a.transposed(), beta, c.transposed()));
  }
}

}  // namespace gradwire::linalg
