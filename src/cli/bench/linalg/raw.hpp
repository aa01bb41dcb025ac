#pragma once

#include <memory>

#include "gradwire/view.hpp"

namespace gradwire::cli::bench {

/// The libraries' own calls on column-major float32 matrices of one order, with nothing around them. Scratch
/// is allocated beforehand, and no call reads LAPACK's info.
class RawLibrary {
 public:
  RawLibrary() = default;
  RawLibrary(const RawLibrary&) = delete;
  RawLibrary& operator=(const RawLibrary&) = delete;
  virtual ~RawLibrary() = default;

  virtual void gemv(const float* a, const float* x, float* y) = 0;
  virtual void gemm(const float* a, const float* b, float* c) = 0;
  virtual void getrf(float* a, std::int64_t* pivots) = 0;

  /// It reads the lower triangle. The vectors replace a.
  virtual void syev(float* a, float* values) = 0;
};

[[nodiscard]] std::unique_ptr<RawLibrary> make_cpu_library(int order);

/// The GPU must be the current one for as long as the library is used.
[[nodiscard]] std::unique_ptr<RawLibrary> make_cuda_library(int order, Device gpu, Stream stream);

}  // namespace gradwire::cli::bench
