#include "linalg/backend.hpp"

#include <cublas_v2.h>

#include "core/cuda/runtime.hpp"
#include "core/fail.hpp"
#include "gradwire/buffer.hpp"
#include "linalg/cuda/elementwise.hpp"

namespace gradwire::linalg::detail {
namespace {

// What NVIDIA recommends for Hopper, and more than older GPUs need.
constexpr std::int64_t cublas_scratch_bytes = std::int64_t{32} << 20;

void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::out_of_memory : ErrorCode::device, what,
       " failed: ", cublasGetStatusString(status));
}

cublasOperation_t operation_of(const GemmInput& input) {
  return input.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

struct DestroyHandle {
  Device device;

  void operator()(cublasHandle_t handle) const noexcept {
    int previous = device.index;
    static_cast<void>(cudaGetDevice(&previous));
    static_cast<void>(cudaSetDevice(device.index));
    static_cast<void>(cublasDestroy(handle));
    static_cast<void>(cudaSetDevice(previous));
  }
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(Device device, Stream stream)
      : device_(device),
        stream_(stream),
        scratch_(device, DType::uint8, cublas_scratch_bytes),
        handle_(nullptr, DestroyHandle{device}) {
    const gpu::DeviceScope scope(device);
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle), "cublasCreate");
    handle_.reset(handle);
    check(cublasSetMathMode(handle, CUBLAS_DEFAULT_MATH), "cublasSetMathMode");
    // In this order: setting the stream resets the workspace.
    check(cublasSetStream(handle, stream), "cublasSetStream");
    check(cublasSetWorkspace(handle, scratch_.view().data, scratch_.view().bytes()), "cublasSetWorkspace");
  }

  void gemm(const GemmCall& call) override {
    const gpu::DeviceScope scope(device_);
    check(cublasSgemm(handle_.get(), operation_of(call.a), operation_of(call.b), call.m, call.n, call.k,
                      &call.alpha, call.a.data, call.a.leading, call.b.data, call.b.leading, &call.beta,
                      call.c, call.c_leading),
          "cublasSgemm");
  }

  void apply(const ApplyCall& call) override {
    const gpu::DeviceScope scope(device_);
    launch(call, stream_);
  }

  void sum_columns(const SumColumnsCall& call) override {
    const gpu::DeviceScope scope(device_);
    launch(call, stream_);
  }

 private:
  Device device_;
  Stream stream_;
  Buffer scratch_;
  std::unique_ptr<cublasContext, DestroyHandle> handle_;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(Device device, Stream stream) {
  return std::make_unique<CudaBackend>(device, stream);
}

}  // namespace gradwire::linalg::detail
