#include <algorithm>

#include "core/floats.hpp"
#include "linalg/arguments.hpp"

namespace gradwire::linalg {
namespace {

bool is_short(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }

/// A float32 copy of a 16-bit matrix in host memory.
ConstMatrix widened(Workspace::Scope& scope, ConstMatrix a) {
  const View storage = scope.allocate(DType::float32, a.rows * a.columns).view();
  const ConstMatrix lines = a.layout == Layout::row_major ? a : a.transposed();
  with_gradient_type(a.storage.dtype, [&]<class T>(T /*type*/) {
    float* to = storage.as<float>();
    for (std::int64_t line = 0; line < lines.rows; ++line) {
      const T* from = a.storage.as<T>() + (line * a.leading);
      to = std::transform(from, from + lines.columns, to, [](T value) { return widen(value); });
    }
  });
  return matrix_of(storage, a.rows, a.columns, a.layout);
}

struct Factor {
  ConstMatrix matrix;
  Op op;

  [[nodiscard]] std::int64_t rows() const { return op == Op::none ? matrix.rows : matrix.columns; }
  [[nodiscard]] std::int64_t columns() const { return op == Op::none ? matrix.columns : matrix.rows; }

  /// The same factor in a form that the back end takes.
  [[nodiscard]] Factor for_blas(detail::Engine& engine, Workspace::Scope& scope) const {
    const bool widens = is_short(matrix.storage.dtype) && !matrix.storage.device.is_cuda();
    const ConstMatrix input = widens ? widened(scope, matrix) : matrix;
    const detail::StoredOp stored = detail::stored_op(op, input.layout, input.storage.dtype);
    if (!stored.conjugate) return {input, stored.op};
    return {engine.scratch_copy(scope, input.transposed(), {.conjugate = true}), Op::none};
  }
};

}  // namespace

void gemm(Context& context, Op op_a, Op op_b, Scalar alpha, ConstMatrix a, ConstMatrix b, Scalar beta,
          Matrix c) {
  detail::Arguments arguments(context, "gemm", detail::Types::gemm_inputs, detail::Sizes::int32);
  arguments.check_choice("op_a", op_a, Op::adjoint);
  arguments.check_choice("op_b", op_b, Op::adjoint);
  const detail::Operand first = arguments.check("a", a);
  const detail::Operand second = arguments.check("b", b);
  const detail::Operand result =
      arguments.check("c", c, is_short(arguments.dtype()) ? DType::float32 : arguments.dtype());
  arguments.check("alpha", alpha);
  arguments.check("beta", beta);
  Factor left{a, op_a};
  Factor right{b, op_b};
  const std::int64_t inner = left.columns();
  second.require_shape(op_b == Op::none ? inner : b.rows, op_b == Op::none ? b.columns : inner);
  result.require_shape(left.rows(), right.columns());
  result.require_apart_from(first);
  result.require_apart_from(second);

  detail::Engine& engine = arguments.engine();
  if (c.rows == 0 || c.columns == 0 || inner == 0 || alpha == 0.0) {
    // The inputs may be null, which BLAS does not promise to accept.
    engine.scale(c, beta);
    return;
  }
  if (c.layout == Layout::row_major) {
    left = {b.transposed(), op_b};
    right = {a.transposed(), op_a};
    c = c.transposed();
  }
  Workspace::Scope scope(engine.workspace);
  left = left.for_blas(engine, scope);
  right = right.for_blas(engine, scope);
  engine.blas->run({.routine = detail::BlasRoutine::gemm,
                    .dtype = left.matrix.storage.dtype,
                    .op = left.op,
                    .op_b = right.op,
                    .m = static_cast<int>(c.rows),
                    .n = static_cast<int>(c.columns),
                    .k = static_cast<int>(inner),
                    .alpha = alpha,
                    .beta = beta,
                    .a = detail::array_of(left.matrix),
                    .b = detail::array_of(right.matrix),
                    .c = detail::array_of(c)});
}

}  // namespace gradwire::linalg
