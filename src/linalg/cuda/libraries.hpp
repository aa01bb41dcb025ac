#pragma once

#include <cublas_v2.h>
#include <cusolverDn.h>

#include <memory>

#include "core/cuda/runtime.hpp"
#include "core/fail.hpp"
#include "gradwire/linalg/context.hpp"
#include "linalg/cuda/lazy_load.hpp"

// What the users of cuBLAS and cuSOLVER share.
namespace gradwire::linalg::detail {

inline void check(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorCode::out_of_memory : ErrorCode::device, what,
       " failed: ", GRADWIRE_CUBLAS(cublasGetStatusString)(status));
}

inline void check(cusolverStatus_t status, const char* what) {
  if (status == CUSOLVER_STATUS_SUCCESS) return;
  fail(status == CUSOLVER_STATUS_ALLOC_FAILED ? ErrorCode::out_of_memory : ErrorCode::device, what,
       " failed with cusolverStatus_t ", static_cast<int>(status));
}

/// Destroys a handle with its own GPU current.
template <auto destroy>
struct DestroyOn {
  Device device;

  void operator()(auto* handle) const noexcept {
    gpu::release_on(device, [&] { return destroy(handle); });
  }
};

template <class T, auto destroy>
using Handle = std::unique_ptr<T, DestroyOn<destroy>>;

inline cublasOperation_t cuda_code(Op op) {
  if (op == Op::none) return CUBLAS_OP_N;
  return op == Op::transpose ? CUBLAS_OP_T : CUBLAS_OP_C;
}

inline cublasFillMode_t cuda_code(Triangle triangle) {
  return triangle == Triangle::lower ? CUBLAS_FILL_MODE_LOWER : CUBLAS_FILL_MODE_UPPER;
}

/// CUDA's name for a floating-point type.
inline cudaDataType cuda_code(DType dtype) {
  if (dtype == DType::float16) return CUDA_R_16F;
  if (dtype == DType::bfloat16) return CUDA_R_16BF;
  if (dtype == DType::float32) return CUDA_R_32F;
  if (dtype == DType::float64) return CUDA_R_64F;
  return dtype == DType::complex64 ? CUDA_C_32F : CUDA_C_64F;
}

}  // namespace gradwire::linalg::detail
