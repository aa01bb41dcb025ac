#include "comm/add.hpp"
#include "core/fail.hpp"

namespace gradwire::comm {

void add_on_gpu(Device /*device*/, const float* /*term*/, float* /*sum*/, std::int64_t /*count*/,
                Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::comm
