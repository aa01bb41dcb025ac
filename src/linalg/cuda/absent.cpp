#include "core/fail.hpp"
#include "linalg/backend.hpp"

namespace gradwire::linalg::detail {

std::unique_ptr<Backend> make_cuda_backend(Device /*device*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::linalg::detail
