#include "comm/nccl/gpu.hpp"

#include <nccl.h>

#include <bit>
#include <cstdlib>
#include <string_view>

#include "core/cuda/context.hpp"
#include "core/cuda/runtime.hpp"
#include "core/fail.hpp"
#include "core/streams.hpp"
#include "gradwire/nccl.hpp"

namespace gradwire {
namespace {

std::string version_text(int code) {
  const int major_unit = code < 10000 ? 1000 : 10000;  // The encoding changed with 2.9.
  return concat(code / major_unit, ".", code % major_unit / 100, ".", code % 100);
}

}  // namespace

NcclInfo nccl_info() {
  NcclInfo info;
  static_cast<void>(ncclGetVersion(&info.version));
  const char* const blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (gpu::device_count() == 0) {
    info.why_unavailable = cuda_info().why_unavailable;
  } else if (info.version < NCCL_VERSION(2, 27, 0)) {
    // Older ones keep a nonblocking call's state with the calling thread, and the transport uses several.
    info.why_unavailable = concat("the loaded libnccl.so.2 is version ", version_text(info.version),
                                  ", and gradwire needs 2.27 or newer; put one first on LD_LIBRARY_PATH");
  } else if (blocking != nullptr && std::string_view(blocking) == "1") {
    info.why_unavailable = "NCCL_COMM_BLOCKING=1 would take the deadline from every wait; unset it";
  }
  return info;
}

namespace comm {

void require_nccl(Device device) {
  const std::string why = nccl_info().why_unavailable;
  if (!why.empty()) fail(ErrorCode::unavailable, "NCCL is unavailable: ", why);
  if (!device.is_cuda()) fail(ErrorCode::invalid_argument, "NCCL needs a GPU, but options.device is cpu");
  require_available(device);
}

Device current_gpu() {
  require_nccl(Device::cuda());
  int index = 0;
  gpu::check(cudaGetDevice(&index), "cudaGetDevice");
  // On a thread without a context, the runtime may remember the GPU of a scope that has ended.
  return Device::cuda(gpu::current_context() == nullptr ? 0 : index);
}

GpuUuid uuid_of(Device device) {
  cudaDeviceProp properties{};
  gpu::check(cudaGetDeviceProperties(&properties, device.index), "cudaGetDeviceProperties");
  return std::bit_cast<GpuUuid>(properties.uuid);
}

}  // namespace comm
}  // namespace gradwire
