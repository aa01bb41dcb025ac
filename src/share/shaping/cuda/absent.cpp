#include "core/fail.hpp"
#include "share/shaping/passes.hpp"

namespace gradwire::shaping {

std::shared_ptr<const Runner> make_cuda_runner(Device /*device*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::shaping
