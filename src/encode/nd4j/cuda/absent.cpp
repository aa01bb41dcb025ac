#include "core/fail.hpp"
#include "encode/nd4j/backend.hpp"

namespace gradwire::nd4j {

std::unique_ptr<Backend> make_cuda_backend(std::int64_t /*largest*/, Report& /*report*/, Device /*device*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::nd4j
