#include "linalg/backend.hpp"

#include <cblas.h>

#include <algorithm>
#include <array>

#include "linalg/operations.hpp"

namespace gradwire::linalg {
namespace detail {
namespace {

CBLAS_TRANSPOSE operation_of(const GemmInput& input) { return input.transposed ? CblasTrans : CblasNoTrans; }

// The two common cases have loops of their own, which the compiler can vectorise.
template <class Op>
void apply_to_row(const ApplyCall& call, std::int64_t row, Op op) {
  const std::int64_t columns = call.columns;
  const Strided<const float> a{&call.a(row, 0), 0, call.a.column_stride};
  const Strided<const float> b = call.b.data == nullptr
                                     ? Strided<const float>{&call.scalar}
                                     : Strided<const float>{&call.b(row, 0), 0, call.b.column_stride};
  float* out = &call.out(row, 0);
  if (a.column_stride == 1 && b.column_stride == 1) {
    for (std::int64_t column = 0; column < columns; ++column)
      out[column] = op(a.data[column], b.data[column]);
  } else if (a.column_stride == 1 && b.column_stride == 0) {
    const float repeated = *b.data;
    for (std::int64_t column = 0; column < columns; ++column) out[column] = op(a.data[column], repeated);
  } else {
    for (std::int64_t column = 0; column < columns; ++column) out[column] = op(a(0, column), b(0, column));
  }
}

class CpuBackend final : public Backend {
 public:
  void gemm(const GemmCall& call) override {
    cblas_sgemm(CblasColMajor, operation_of(call.a), operation_of(call.b), call.m, call.n, call.k, call.alpha,
                call.a.data, call.a.leading, call.b.data, call.b.leading, call.beta, call.c, call.c_leading);
  }

  void apply(const ApplyCall& call) override {
    with_functor(call.op, [&](auto op) {
      for (std::int64_t row = 0; row < call.rows; ++row) apply_to_row(call, row, op);
    });
  }

  // A band of columns at a time, so that either layout uses whole cache lines.
  void sum_columns(const SumColumnsCall& call) override {
    constexpr std::int64_t band = 64;
    for (std::int64_t first = 0; first < call.columns; first += band) {
      const std::int64_t width = std::min(band, call.columns - first);
      std::array<double, band> sums{};
      for (std::int64_t row = 0; row < call.rows; ++row) {
        for (std::int64_t i = 0; i < width; ++i) sums[i] += call.a(row, first + i);
      }
      for (std::int64_t i = 0; i < width; ++i) call.out(0, first + i) = static_cast<float>(sums[i]);
    }
  }
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

}  // namespace detail

void set_cpu_threads(int threads) {
  if (threads < 1) fail(ErrorCode::invalid_argument, "threads must be at least 1, not ", threads);
  openblas_set_num_threads(threads);
}

}  // namespace gradwire::linalg
