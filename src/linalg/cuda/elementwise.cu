#include "linalg/cuda/elementwise.hpp"

#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/system_error.h>

#include "linalg/operations.hpp"

namespace gradwire::linalg::detail {
namespace {

template <class Op>
struct ApplyAt {
  ApplyCall call;

  __device__ void operator()(std::int64_t index) const {
    const std::int64_t row = index / call.columns;
    const std::int64_t column = index - (row * call.columns);
    const float b = call.b.data == nullptr ? call.scalar : call.b(row, column);
    call.out(row, column) = Op{}(call.a(row, column), b);
  }
};

struct SumColumnAt {
  SumColumnsCall call;

  __device__ void operator()(std::int64_t column) const {
    double sum = 0;
#pragma unroll 8
    for (std::int64_t row = 0; row < call.rows; ++row) sum += call.a(row, column);
    call.out(0, column) = static_cast<float>(sum);
  }
};

// for_each needs no temporary storage, and under par_nosync it does not wait.
template <class Body>
void for_each_index(const char* routine, std::int64_t count, const Body& body, Stream stream) {
  try {
    thrust::for_each_n(thrust::cuda::par_nosync.on(stream), thrust::counting_iterator<std::int64_t>(0), count,
                       body);
  } catch (const thrust::system_error& error) {
    fail(ErrorCode::device, routine, " failed: ", error.what());
  }
}

}  // namespace

void launch(const ApplyCall& call, Stream stream) {
  with_functor(call.op, [&](auto op) {
    for_each_index("apply", call.rows * call.columns, ApplyAt<decltype(op)>{call}, stream);
  });
}

void launch(const SumColumnsCall& call, Stream stream) {
  for_each_index("sum_columns", call.columns, SumColumnAt{call}, stream);
}

}  // namespace gradwire::linalg::detail
