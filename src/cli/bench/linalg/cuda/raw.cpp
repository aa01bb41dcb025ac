#include "cli/bench/linalg/raw.hpp"

#include <algorithm>
#include <vector>

#include "gradwire/buffer.hpp"
#include "linalg/cuda/libraries.hpp"

namespace gradwire::cli::bench {
namespace {

using linalg::detail::check;
using linalg::detail::Handle;

constexpr cudaDataType real = CUDA_R_32F;
constexpr float one = 1;
constexpr float nought = 0;

template <class T, auto destroy>
Handle<T, destroy> create(Device gpu, auto function) {
  T* handle = nullptr;
  check(function(&handle), "creating a library's handle");
  return {handle, {gpu}};
}

class CudaLibraries final : public RawLibrary {
 public:
  CudaLibraries(int order, Device gpu, Stream stream)
      : n_(order),
        info_(gpu, DType::int32, 1),
        blas_(create<cublasContext, GRADWIRE_CUBLAS(cublasDestroy)>(gpu, GRADWIRE_CUBLAS(cublasCreate))),
        solver_(create<cusolverDnContext, GRADWIRE_CUSOLVER(cusolverDnDestroy)>(
            gpu, GRADWIRE_CUSOLVER(cusolverDnCreate))),
        params_(create<cusolverDnParams, GRADWIRE_CUSOLVER(cusolverDnDestroyParams)>(
            gpu, GRADWIRE_CUSOLVER(cusolverDnCreateParams))) {
    check(GRADWIRE_CUBLAS(cublasSetStream)(blas_.get(), stream), "cublasSetStream");
    check(GRADWIRE_CUSOLVER(cusolverDnSetStream)(solver_.get(), stream), "cusolverDnSetStream");
    const Buffer sample(gpu, DType::float32, std::int64_t{order} * order);
    const float* a = sample.view().as<float>();
    check(GRADWIRE_CUSOLVER(cusolverDnXgetrf_bufferSize)(solver_.get(), params_.get(), n_, n_, real, a, n_,
                                                         real, &getrf_.device, &getrf_.host),
          "cusolverDnXgetrf_bufferSize");
    check(GRADWIRE_CUSOLVER(cusolverDnXsyevd_bufferSize)(
              solver_.get(), params_.get(), CUSOLVER_EIG_MODE_VECTOR, CUBLAS_FILL_MODE_LOWER, n_, real, a, n_,
              real, a, real, &syev_.device, &syev_.host),
          "cusolverDnXsyevd_bufferSize");
    work_ = Buffer(gpu, DType::uint8, static_cast<std::int64_t>(std::max(getrf_.device, syev_.device)) + 1);
    host_work_.resize(std::max(getrf_.host, syev_.host) + 1);
  }

  void gemv(const float* a, const float* x, float* y) override {
    check(GRADWIRE_CUBLAS(cublasSgemv)(blas_.get(), CUBLAS_OP_N, n_, n_, &one, a, n_, x, 1, &nought, y, 1),
          "cublasSgemv");
  }

  void gemm(const float* a, const float* b, float* c) override {
    check(GRADWIRE_CUBLAS(cublasSgemm)(blas_.get(), CUBLAS_OP_N, CUBLAS_OP_N, n_, n_, n_, &one, a, n_, b, n_,
                                       &nought, c, n_),
          "cublasSgemm");
  }

  void getrf(float* a, std::int64_t* pivots) override {
    check(GRADWIRE_CUSOLVER(cusolverDnXgetrf)(solver_.get(), params_.get(), n_, n_, real, a, n_, pivots, real,
                                              work_.view().data, getrf_.device, host_work_.data(),
                                              getrf_.host, info_.view().as<int>()),
          "cusolverDnXgetrf");
  }

  void syev(float* a, float* values) override {
    check(GRADWIRE_CUSOLVER(cusolverDnXsyevd)(solver_.get(), params_.get(), CUSOLVER_EIG_MODE_VECTOR,
                                              CUBLAS_FILL_MODE_LOWER, n_, real, a, n_, real, values, real,
                                              work_.view().data, syev_.device, host_work_.data(), syev_.host,
                                              info_.view().as<int>()),
          "cusolverDnXsyevd");
  }

 private:
  struct Bytes {
    std::size_t device = 0;
    std::size_t host = 0;
  };

  int n_;
  Bytes getrf_;
  Bytes syev_;
  Buffer info_;
  Buffer work_;
  std::vector<std::byte> host_work_;
  Handle<cublasContext, GRADWIRE_CUBLAS(cublasDestroy)> blas_;
  Handle<cusolverDnContext, GRADWIRE_CUSOLVER(cusolverDnDestroy)> solver_;
  Handle<cusolverDnParams, GRADWIRE_CUSOLVER(cusolverDnDestroyParams)> params_;
};

}  // namespace

std::unique_ptr<RawLibrary> make_cuda_library(int order, Device gpu, Stream stream) {
  return std::make_unique<CudaLibraries>(order, gpu, stream);
}

}  // namespace gradwire::cli::bench
