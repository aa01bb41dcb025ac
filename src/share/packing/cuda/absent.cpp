#include "core/fail.hpp"
#include "share/packing/pass.hpp"

namespace gradwire::packing {

void preload_on_gpu(Device /*device*/) { fail(ErrorCode::unavailable, built_without_cuda); }

void run_on_gpu(Device /*device*/, const Pass& /*pass*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::packing
