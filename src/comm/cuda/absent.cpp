#include "comm/add.hpp"
#include "core/fail.hpp"

namespace gradwire::comm {

void add_on_gpu(ConstView /*term*/, View /*sum*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::comm
