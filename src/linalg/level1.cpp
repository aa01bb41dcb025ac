#include "linalg/arguments.hpp"

namespace gradwire::linalg {
namespace {

using detail::Arguments;
using detail::array_of;
using detail::BlasRoutine;
using detail::Operand;

Arguments arguments_of(Context& context, const char* routine) {
  return {context, routine, detail::Types::real_or_complex, detail::Sizes::int32};
}

/// dot, dotu, or nrm2 with x for y. Without a `result` it waits, and returns the value.
Scalar reduce_vectors(Context& context, const char* name, BlasRoutine routine, ConstVector x, ConstVector y,
                      std::optional<View> result) {
  Arguments arguments = arguments_of(context, name);
  const Operand first = arguments.check("x", x);
  const Operand second = arguments.check("y", y);
  second.require_size(x.size);
  const DType dtype = routine == BlasRoutine::nrm2 ? detail::real_type_of(x.storage.dtype) : x.storage.dtype;
  if (result) {
    const Operand output = arguments.check("result", *result, dtype, 1);
    output.require_apart_from(first);
    output.require_apart_from(second);
  }

  detail::Engine& engine = arguments.engine();
  Workspace::Scope scope(engine.workspace);
  const View target = result ? *result : scope.allocate(dtype, 1).view();
  if (x.size == 0) {
    zero(target, context.stream());
  } else {
    engine.blas->run({.routine = routine,
                      .dtype = arguments.dtype(),
                      .n = static_cast<int>(x.size),
                      .x = array_of(x),
                      .y = array_of(y),
                      .result = target.data});
  }
  return result ? Scalar() : engine.read(target);
}

}  // namespace

void axpy(Context& context, Scalar alpha, ConstVector x, Vector y) {
  Arguments arguments = arguments_of(context, "axpy");
  const Operand input = arguments.check("x", x);
  const Operand output = arguments.check("y", y);
  arguments.check("alpha", alpha);
  output.require_size(x.size);
  output.require_apart_from(input);
  if (x.size == 0 || alpha == 0.0) return;
  arguments.engine().blas->run({.routine = BlasRoutine::axpy,
                                .dtype = arguments.dtype(),
                                .n = static_cast<int>(x.size),
                                .alpha = alpha,
                                .x = array_of(x),
                                .y = array_of(y)});
}

// The libraries disagree on whether a factor of 0 clears NaN, so this is not theirs.
void scal(Context& context, Scalar alpha, Vector x) {
  Arguments arguments = arguments_of(context, "scal");
  arguments.check("x", x);
  arguments.check("alpha", alpha);
  arguments.engine().scale(matrix_of(x), alpha);
}

void dot(Context& context, ConstVector x, ConstVector y, View result) {
  reduce_vectors(context, "dot", BlasRoutine::dotc, x, y, result);
}

void dotu(Context& context, ConstVector x, ConstVector y, View result) {
  reduce_vectors(context, "dotu", BlasRoutine::dotu, x, y, result);
}

void nrm2(Context& context, ConstVector x, View result) {
  reduce_vectors(context, "nrm2", BlasRoutine::nrm2, x, x, result);
}

Scalar dot(Context& context, ConstVector x, ConstVector y) {
  return reduce_vectors(context, "dot", BlasRoutine::dotc, x, y, {});
}

Scalar dotu(Context& context, ConstVector x, ConstVector y) {
  return reduce_vectors(context, "dotu", BlasRoutine::dotu, x, y, {});
}

double nrm2(Context& context, ConstVector x) {
  return reduce_vectors(context, "nrm2", BlasRoutine::nrm2, x, x, {}).real();
}

}  // namespace gradwire::linalg
