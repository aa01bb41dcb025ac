#include "core/fail.hpp"
#include "core/streams.hpp"

namespace gradwire {

CudaInfo cuda_info() { return {.why_unavailable = built_without_cuda}; }

int gpu::device_count() { return 0; }

Stream gpu::create_stream(Device /*device*/) { fail(ErrorCode::unavailable, built_without_cuda); }

void gpu::destroy_stream(Stream /*stream*/) noexcept {}

bool gpu::is_idle(Device /*device*/, Stream /*stream*/) { fail(ErrorCode::unavailable, built_without_cuda); }

}  // namespace gradwire
