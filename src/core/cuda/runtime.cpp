#include "core/cuda/runtime.hpp"

#include "core/fail.hpp"
#include "core/streams.hpp"

namespace gradwire::gpu {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  // Otherwise the check after the next launch would report this error again.
  static_cast<void>(cudaGetLastError());
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::out_of_memory : ErrorCode::device, what,
       " failed: ", cudaGetErrorString(status));
}

int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

void make_current(Device device) { check(cudaSetDevice(device.index), "cudaSetDevice"); }

Stream create_stream(Device device, bool urgent) {
  const DeviceScope scope(device);
  Stream stream = nullptr;
  int highest = 0;
  if (urgent) check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "reading stream priorities");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "creating a stream");
  return stream;
}

bool is_idle(Device device, Stream stream) {
  const DeviceScope scope(device);
  const cudaError_t status = cudaStreamQuery(stream);
  if (status == cudaErrorNotReady) return false;
  check(status, "work on the GPU");
  return true;
}

bool is_capturing(Device device, Stream stream) {
  const DeviceScope scope(device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace gradwire::gpu
