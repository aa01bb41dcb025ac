#include "core/fail.hpp"
#include "linalg/backend.hpp"

namespace gradwire::linalg::detail {

std::unique_ptr<Blas> make_cuda_blas(Device /*device*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

std::unique_ptr<Solver> make_cuda_solver(Device /*device*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

std::unique_ptr<Kernels> make_cuda_kernels(Device /*device*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::linalg::detail
