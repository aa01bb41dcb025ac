#include "core/fail.hpp"
#include "encode/backend.hpp"

namespace gradwire::native {

std::unique_ptr<Backend> make_cuda_backend(const Layout& /*layout*/, const CodecMemory& /*memory*/,
                                           Device /*device*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void add_squares_on_gpu(ConstView /*values*/, double* /*total*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::native
