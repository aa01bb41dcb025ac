#include "gradwire/buffer.hpp"
#include "linalg/blas_calls.hpp"
#include "linalg/cuda/libraries.hpp"

namespace gradwire::linalg::detail {
namespace {

// What NVIDIA recommends for Hopper, and more than older GPUs need.
constexpr std::int64_t cublas_scratch_bytes = std::int64_t{32} << 20;

/// The header overloads this one, so its signature is spelled out.
using GemmEx =
    Late<CudaLibrary::cublas, "cublasGemmEx",
         cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                        const void*, cudaDataType, int, const void*, cudaDataType, int, const void*, void*,
                        cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t)>;

#define FAMILY(s, d, c, z) \
  Family(GRADWIRE_CUBLAS(s), GRADWIRE_CUBLAS(d), GRADWIRE_CUBLAS(c), GRADWIRE_CUBLAS(z))

class Cublas final : public Blas {
 public:
  static constexpr auto axpy = FAMILY(cublasSaxpy, cublasDaxpy, cublasCaxpy, cublasZaxpy);
  static constexpr auto dotu = FAMILY(cublasSdot, cublasDdot, cublasCdotu, cublasZdotu);
  static constexpr auto dotc = FAMILY(cublasSdot, cublasDdot, cublasCdotc, cublasZdotc);
  static constexpr auto nrm2 = FAMILY(cublasSnrm2, cublasDnrm2, cublasScnrm2, cublasDznrm2);
  static constexpr auto gemv = FAMILY(cublasSgemv, cublasDgemv, cublasCgemv, cublasZgemv);
  static constexpr auto gbmv = FAMILY(cublasSgbmv, cublasDgbmv, cublasCgbmv, cublasZgbmv);
  static constexpr auto hemv = FAMILY(cublasSsymv, cublasDsymv, cublasChemv, cublasZhemv);
  static constexpr auto hbmv = FAMILY(cublasSsbmv, cublasDsbmv, cublasChbmv, cublasZhbmv);
  static constexpr auto hpmv = FAMILY(cublasSspmv, cublasDspmv, cublasChpmv, cublasZhpmv);
  static constexpr auto trmv = FAMILY(cublasStrmv, cublasDtrmv, cublasCtrmv, cublasZtrmv);
  static constexpr auto tbmv = FAMILY(cublasStbmv, cublasDtbmv, cublasCtbmv, cublasZtbmv);
  static constexpr auto tpmv = FAMILY(cublasStpmv, cublasDtpmv, cublasCtpmv, cublasZtpmv);
  static constexpr auto trsv = FAMILY(cublasStrsv, cublasDtrsv, cublasCtrsv, cublasZtrsv);
  static constexpr auto tbsv = FAMILY(cublasStbsv, cublasDtbsv, cublasCtbsv, cublasZtbsv);
  static constexpr auto tpsv = FAMILY(cublasStpsv, cublasDtpsv, cublasCtpsv, cublasZtpsv);
  static constexpr auto geru = FAMILY(cublasSger, cublasDger, cublasCgeru, cublasZgeru);
  static constexpr auto her = FAMILY(cublasSsyr, cublasDsyr, cublasCher, cublasZher);
  static constexpr auto hpr = FAMILY(cublasSspr, cublasDspr, cublasChpr, cublasZhpr);
  static constexpr auto her2 = FAMILY(cublasSsyr2, cublasDsyr2, cublasCher2, cublasZher2);
  static constexpr auto hpr2 = FAMILY(cublasSspr2, cublasDspr2, cublasChpr2, cublasZhpr2);
  static constexpr auto gemm = FAMILY(cublasSgemm, cublasDgemm, cublasCgemm, cublasZgemm);

  Cublas(Device device, Stream stream)
      : device_(device), scratch_(device, DType::uint8, cublas_scratch_bytes), handle_(nullptr, {device}) {
    const gpu::DeviceScope scope(device);
    cublasHandle_t handle = nullptr;
    check(GRADWIRE_CUBLAS(cublasCreate)(&handle), "cublasCreate");
    handle_.reset(handle);
    check(GRADWIRE_CUBLAS(cublasSetMathMode)(handle, CUBLAS_DEFAULT_MATH), "cublasSetMathMode");
    // In this order: setting the stream resets the workspace.
    check(GRADWIRE_CUBLAS(cublasSetStream)(handle, stream), "cublasSetStream");
    check(GRADWIRE_CUBLAS(cublasSetWorkspace)(handle, scratch_.view().data, scratch_.view().bytes()),
          "cublasSetWorkspace");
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
    check(GRADWIRE_CUBLAS(cublasSetPointerMode)(handle_.get(), CUBLAS_POINTER_MODE_DEVICE),
          "cublasSetPointerMode");
    const cublasStatus_t status = function(handle_.get(), arguments..., result);
    check(GRADWIRE_CUBLAS(cublasSetPointerMode)(handle_.get(), CUBLAS_POINTER_MODE_HOST),
          "cublasSetPointerMode");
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
        GemmEx::call(handle_.get(), code(call.op), code(call.op_b), call.m, call.n, call.k, &alpha,
                     call.a.data, inputs, call.a.step, call.b.data, inputs, call.b.step, &beta,
                     Address{call.c.data}, CUDA_R_32F, call.c.step, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "cublasGemmEx");
  }

  Device device_;
  Buffer scratch_;
  Handle<cublasContext, GRADWIRE_CUBLAS(cublasDestroy)> handle_;
};

}  // namespace

std::unique_ptr<Blas> make_cuda_blas(Device device, Stream stream) {
  return std::make_unique<Cublas>(device, stream);
}

}  // namespace gradwire::linalg::detail
