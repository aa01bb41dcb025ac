#include <lapacke.h>

#include <algorithm>

#include "linalg/blas_calls.hpp"

// LAPACKE's _work functions neither allocate nor, for column-major matrices, copy.
namespace gradwire::linalg::detail {
namespace {

static_assert(std::is_same_v<lapack_int, int>, "LAPACK must count in 32 bits");

int* scratch_ints(Workspace::Scope& scope, int count) {
  return scope.allocate(DType::int32, count).view().as<int>();
}

int factor(const SolverCall& call, Workspace::Scope& scope) {
  constexpr Family getrf{LAPACKE_sgetrf_work, LAPACKE_dgetrf_work, LAPACKE_cgetrf_work, LAPACKE_zgetrf_work};
  const int count = std::min(call.rows, call.columns);
  int* pivots = scratch_ints(scope, count);
  const int info = getrf.with(call.dtype, [&](auto function) {
    return function(LAPACK_COL_MAJOR, call.rows, call.columns, Address{call.a.data}, call.a.step, pivots);
  });
  std::int64_t* wide_pivots = Address{call.pivots};
  std::copy_n(pivots, count, wide_pivots);
  return info;
}

int substitute(const SolverCall& call, Workspace::Scope& scope) {
  constexpr Family getrs{LAPACKE_sgetrs_work, LAPACKE_dgetrs_work, LAPACKE_cgetrs_work, LAPACKE_zgetrs_work};
  int* pivots = scratch_ints(scope, call.rows);
  std::transform(call.pivots, call.pivots + call.rows, pivots,
                 [](std::int64_t row) { return static_cast<int>(row); });
  const char op = "NTC"[static_cast<int>(call.op)];
  return getrs.with(call.dtype, [&](auto function) {
    return function(LAPACK_COL_MAJOR, op, call.rows, call.right_sides, Address{call.a.data}, call.a.step,
                    pivots, Address{call.b.data}, call.b.step);
  });
}

// The sizes are LAPACK's documented least, plus room for its blocked code. It would answer a query in the
// matrix's type, and a float32 can round a large size down.
int eigensolve(const SolverCall& call, Workspace::Scope& scope) {
  const int n = call.rows;
  const int square = call.vectors ? n * n : 0;
  const int linear = (6 * n) + 1 + (64 * (n + 65));
  const int integer_count = (5 * n) + 3;
  const int work_count = linear + (is_complex(call.dtype) ? square : 2 * square);
  const auto run = [&](auto function, auto... real_work) {
    const Address work{scope.allocate(call.dtype, work_count).view().data};
    return function(LAPACK_COL_MAJOR, call.vectors ? 'V' : 'N', call.triangle == Triangle::lower ? 'L' : 'U',
                    n, Address{call.a.data}, call.a.step, Address{call.values}, work, work_count,
                    real_work..., scratch_ints(scope, integer_count), integer_count);
  };
  if (call.dtype == DType::float32) return run(LAPACKE_ssyevd_work);
  if (call.dtype == DType::float64) return run(LAPACKE_dsyevd_work);
  const int real_count = (5 * n) + 1 + (2 * square);
  const Address real_work{scope.allocate(real_type_of(call.dtype), real_count).view().data};
  return call.dtype == DType::complex64 ? run(LAPACKE_cheevd_work, real_work, real_count)
                                        : run(LAPACKE_zheevd_work, real_work, real_count);
}

class Lapack final : public Solver {
 public:
  int run(const SolverCall& call, Workspace& workspace, Workspace& /*host_workspace*/) override {
    Workspace::Scope scope(workspace);
    if (call.routine == SolverRoutine::getrf) return factor(call, scope);
    return call.routine == SolverRoutine::getrs ? substitute(call, scope) : eigensolve(call, scope);
  }
};

}  // namespace

std::unique_ptr<Solver> make_cpu_solver() { return std::make_unique<Lapack>(); }

}  // namespace gradwire::linalg::detail
