#include "arrays/convert.hpp"
#include "core/fail.hpp"

namespace gradwire::gpu {

std::int64_t first_misfit(ConstView /*from*/, DType /*to*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void convert(ConstView /*from*/, View /*to*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::gpu
