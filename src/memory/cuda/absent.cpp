#include "core/fail.hpp"
#include "memory/gpu_memory.hpp"

namespace gradwire::gpu {

std::shared_ptr<void> allocate(Device /*device*/, std::size_t /*bytes*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

std::shared_ptr<void> allocate_pinned(Device /*device*/, std::size_t /*bytes*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void copy(Device /*device*/, const void* /*from*/, void* /*to*/, std::size_t /*bytes*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void zero(Device /*device*/, void* /*data*/, std::size_t /*bytes*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

Device device_of(Device /*user*/, const void* /*data*/) { fail(ErrorCode::unavailable, built_without_cuda); }

IpcHandle export_memory(Device /*device*/, void* /*data*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

std::shared_ptr<void> import_memory(Device /*device*/, const IpcHandle& /*handle*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::gpu
