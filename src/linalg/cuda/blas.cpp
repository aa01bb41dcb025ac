#include "gradwire/buffer.hpp"
#include "linalg/blas_calls.hpp"
#include "linalg/cuda/libraries.hpp"

namespace gradwire::linalg::detail {
namespace {

// What NVIDIA recommends for Hopper, and more than older GPUs need.
constexpr std::int64_t cublas_scratch_bytes = std::int64_t{32} << 20;

class Cublas final : public Blas {
 public:
  static constexpr Family axpy{cublasSaxpy, cublasDaxpy, cublasCaxpy, cublasZaxpy};
  static constexpr Family dotu{cublasSdot, cublasDdot, cublasCdotu, cublasZdotu};
  static constexpr Family dotc{cublasSdot, cublasDdot, cublasCdotc, cublasZdotc};
  static constexpr Family nrm2{cublasSnrm2, cublasDnrm2, cublasScnrm2, cublasDznrm2};
  static constexpr Family gemv{cublasSgemv, cublasDgemv, cublasCgemv, cublasZgemv};
  static constexpr Family gbmv{cublasSgbmv, cublasDgbmv, cublasCgbmv, cublasZgbmv};
  static constexpr Family hemv{cublasSsymv, cublasDsymv, cublasChemv, cublasZhemv};
  static constexpr Family hbmv{cublasSsbmv, cublasDsbmv, cublasChbmv, cublasZhbmv};
  static constexpr Family hpmv{cublasSspmv, cublasDspmv, cublasChpmv, cublasZhpmv};
  static constexpr Family trmv{cublasStrmv, cublasDtrmv, cublasCtrmv, cublasZtrmv};
  static constexpr Family tbmv{cublasStbmv, cublasDtbmv, cublasCtbmv, cublasZtbmv};
  static constexpr Family tpmv{cublasStpmv, cublasDtpmv, cublasCtpmv, cublasZtpmv};
  static constexpr Family trsv{cublasStrsv, cublasDtrsv, cublasCtrsv, cublasZtrsv};
  static constexpr Family tbsv{cublasStbsv, cublasDtbsv, cublasCtbsv, cublasZtbsv};
  static constexpr Family tpsv{cublasStpsv, cublasDtpsv, cublasCtpsv, cublasZtpsv};
  static constexpr Family geru{cublasSger, cublasDger, cublasCgeru, cublasZgeru};
  static constexpr Family her{cublasSsyr, cublasDsyr, cublasCher, cublasZher};
  static constexpr Family hpr{cublasSspr, cublasDspr, cublasChpr, cublasZhpr};
  static constexpr Family her2{cublasSsyr2, cublasDsyr2, cublasCher2, cublasZher2};
  static constexpr Family hpr2{cublasSspr2, cublasDspr2, cublasChpr2, cublasZhpr2};
  static constexpr Family gemm{cublasSgemm, cublasDgemm, cublasCgemm, cublasZgemm};

  Cublas(Device device, Stream stream)
      : device_(device), scratch_(device, DType::uint8, cublas_scratch_bytes), handle_(nullptr, {device}) {
    const gpu::DeviceScope scope(device);
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle), "cublasCreate");
    handle_.reset(handle);
    check(cublasSetMathMode(handle, CUBLAS_DEFAULT_MATH), "cublasSetMathMode");
    // In this order: setting the stream resets the workspace.
    check(cublasSetStream(handle, stream), "cublasSetStream");
    check(cublasSetWorkspace(handle, scratch_.view().data, scratch_.view().bytes()), "cublasSetWorkspace");
  }

  static cublasOperation_t code(Op op) { return cuda_code(op); }
  static cublasFillMode_t code(Triangle triangle) { return cuda_code(triangle); }
  static cublasDiagType_t code(Diagonal diagonal) {
    return diagonal == Diagonal::unit ? CUBLAS_DIAG_UNIT : CUBLAS_DIAG_NON_UNIT;
  }

  void call_on_matrix(auto function, const auto&... arguments) const {
    check(function(handle_.get(), arguments...), "a cuBLAS routine");
  }

  void call_on_vectors(auto function, const auto&... arguments) const {
    call_on_matrix(function, arguments...);
  }

  /// With the result in device memory, cuBLAS does not wait. Other routines get their scalars from the host.
  void reduce(auto function, Address result, const auto&... arguments) const {
    check(cublasSetPointerMode(handle_.get(), CUBLAS_POINTER_MODE_DEVICE), "cublasSetPointerMode");
    const cublasStatus_t status = function(handle_.get(), arguments..., result);
    check(cublasSetPointerMode(handle_.get(), CUBLAS_POINTER_MODE_HOST), "cublasSetPointerMode");
    check(status, "a cuBLAS routine");
  }

  void run(const BlasCall& call) override {
    const gpu::DeviceScope scope(device_);
    if (call.dtype == DType::float16 || call.dtype == DType::bfloat16) {
      short_gemm(call);
    } else {
      call_blas(*this, call);
    }
  }

 private:
  void short_gemm(const BlasCall& call) const {
    const auto alpha = static_cast<float>(call.alpha.real());
    const auto beta = static_cast<float>(call.beta.real());
    const cudaDataType inputs = cuda_code(call.dtype);
    check(
        cublasGemmEx(handle_.get(), code(call.op), code(call.op_b), call.m, call.n, call.k, &alpha,
                     call.a.data, inputs, call.a.step, call.b.data, inputs, call.b.step, &beta,
                     Address{call.c.data}, CUDA_R_32F, call.c.step, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "cublasGemmEx");
  }

  Device device_;
  Buffer scratch_;
  Handle<cublasContext, cublasDestroy> handle_;
};

}  // namespace

std::unique_ptr<Blas> make_cuda_blas(Device device, Stream stream) {
  return std::make_unique<Cublas>(device, stream);
}

}  // namespace gradwire::linalg::detail
