#include <cmath>

#include "linalg/arguments.hpp"
#include "memory/records.hpp"

namespace gradwire::linalg {
namespace {

using detail::Arguments;
using detail::array_of;
using detail::Engine;
using detail::Operand;
using detail::SolverRoutine;
using Status = Outcome::Status;

Arguments arguments_of(Context& context, const char* routine) {
  return {context, routine, detail::Types::real_or_complex, detail::Sizes::int32};
}

/// On inf or NaN the libraries may fail, report anything or report nothing, so they never get one.
bool is_finite(Context& context, ConstMatrix a) {
  if (a.layout == Layout::column_major) a = a.transposed();
  if (detail::is_complex(a.storage.dtype)) {
    a.storage.dtype = detail::real_type_of(a.storage.dtype);
    a.storage.size *= 2;
    a.columns *= 2;
    a.leading *= 2;
  }
  return std::isfinite(reduce(context, Reduction::max_magnitude, a));
}

/// Returns LAPACK's info, which is then not negative.
int solve(Engine& engine, const char* routine, const detail::SolverCall& call) {
  const int info = engine.solver->run(call, engine.workspace, engine.host_workspace);
  if (info < 0) fail(ErrorCode::device, routine, ": the library refused its argument ", -info);
  return info;
}

/// The libraries would swap with rows outside b.
void check_pivots(Context& context, const Operand& operand, ConstView pivots) {
  Workspace::Scope scope(Engine::of(context).host_workspace);
  const View on_host = scope.allocate(DType::int64, pivots.size).view();
  copy_to_host(pivots, on_host, context.stream());
  for (std::int64_t index = 0; index < pivots.size; ++index) {
    const std::int64_t row = on_host.as<std::int64_t>()[index];
    if (row < 1 || row > pivots.size) {
      operand.refuse("[", index, "] must be from 1 to ", pivots.size, ", not ", row);
    }
  }
}

Outcome eigensolve(Context& context, Triangle triangle, ConstMatrix a, Vector values,
                   std::optional<Matrix> vectors) {
  Arguments arguments = arguments_of(context, "syev");
  arguments.check_choice("triangle", triangle, Triangle::upper);
  const Operand input = arguments.check("a", a);
  input.require_square();
  const std::int64_t order = a.rows;
  if (order > max_syev_order) input.refuse(" has order ", order, "; the limit is ", max_syev_order);
  const DType real_type = detail::real_type_of(arguments.dtype());
  const Operand spectrum = arguments.check("values", values, real_type);
  spectrum.require_size(order);
  spectrum.require_apart_from(input);
  if (vectors) {
    const Operand basis = arguments.check("vectors", *vectors);
    basis.require_shape(order, order);
    basis.require_apart_from(spectrum);
  }
  if (order == 0) return {};

  Engine& engine = arguments.engine();
  Workspace::Scope scope(engine.workspace);
  const Matrix work = engine.scratch_copy(scope, a, {.hermitian = true, .triangle = triangle});
  if (!is_finite(context, work)) return {Status::not_finite};
  const View found = scope.allocate(real_type, order).view();
  const int info = solve(engine, "syev",
                         {.routine = SolverRoutine::syev,
                          .dtype = arguments.dtype(),
                          .rows = static_cast<int>(order),
                          .columns = static_cast<int>(order),
                          .a = array_of(work),
                          .triangle = triangle,
                          .vectors = vectors.has_value(),
                          .values = found.data});
  if (info > 0) return {Status::not_converged, info};
  if (!is_finite(context, matrix_of(vector_of(found)))) return {Status::overflow};
  engine.copy(matrix_of(vector_of(found)), matrix_of(values));
  if (vectors) engine.copy(work, *vectors);
  synchronize(context.device(), context.stream());
  return {};
}

}  // namespace

Outcome getrf(Context& context, Matrix a, View pivots) {
  Arguments arguments = arguments_of(context, "getrf");
  const Operand matrix = arguments.check("a", a);
  arguments.check("pivots", pivots, DType::int64, std::min(a.rows, a.columns)).require_apart_from(matrix);
  if (pivots.size == 0) return {};
  if (!is_finite(context, a)) return {Status::not_finite};

  Engine& engine = arguments.engine();
  Workspace::Scope scope(engine.workspace);
  const bool by_rows = a.layout == Layout::row_major;
  const Matrix work = by_rows ? engine.scratch_copy(scope, a) : a;
  const int info = solve(engine, "getrf",
                         {.routine = SolverRoutine::getrf,
                          .dtype = arguments.dtype(),
                          .rows = static_cast<int>(a.rows),
                          .columns = static_cast<int>(a.columns),
                          .a = array_of(work),
                          .pivots = pivots.as<std::int64_t>()});
  if (by_rows) engine.copy(work, a);
  const bool finite = is_finite(context, a);
  if (info > 0) return {Status::singular, info};
  return {finite ? Status::success : Status::overflow};
}

void getrs(Context& context, Op op, ConstMatrix factors, ConstView pivots, Matrix b) {
  Arguments arguments = arguments_of(context, "getrs");
  arguments.check_choice("op", op, Op::adjoint);
  const Operand matrix = arguments.check("factors", factors);
  matrix.require_square();
  const Operand swaps = arguments.check("pivots", pivots, DType::int64, factors.rows);
  const Operand sides = arguments.check("b", b);
  sides.require_shape(factors.rows, b.columns);
  sides.require_apart_from(matrix);
  sides.require_apart_from(swaps);
  if (b.rows == 0 || b.columns == 0) return;
  check_pivots(context, swaps, pivots);

  Engine& engine = arguments.engine();
  Workspace::Scope scope(engine.workspace);
  if (factors.layout == Layout::row_major) factors = engine.scratch_copy(scope, factors);
  const bool by_rows = b.layout == Layout::row_major;
  const Matrix work = by_rows ? engine.scratch_copy(scope, b) : b;
  solve(engine, "getrs",
        {.routine = SolverRoutine::getrs,
         .dtype = arguments.dtype(),
         .rows = static_cast<int>(factors.rows),
         .columns = static_cast<int>(factors.columns),
         .a = array_of(factors),
         .pivots = pivots.as<std::int64_t>(),
         .op = detail::stored_op(op, Layout::column_major, arguments.dtype()).op,
         .b = array_of(work),
         .right_sides = static_cast<int>(b.columns)});
  if (by_rows) engine.copy(work, b);
  synchronize(context.device(), context.stream());
}

Outcome syev(Context& context, Triangle triangle, ConstMatrix a, Vector values) {
  return eigensolve(context, triangle, a, values, {});
}

Outcome syev(Context& context, Triangle triangle, ConstMatrix a, Vector values, Matrix vectors) {
  return eigensolve(context, triangle, a, values, vectors);
}

}  // namespace gradwire::linalg
