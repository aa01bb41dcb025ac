#include "core/fail.hpp"
#include "support/stall.hpp"

namespace gradwire::test {

void Stall::launch(Device /*gpu*/, Seconds /*longest*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::test
