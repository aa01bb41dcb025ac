#pragma once

#include <cstdint>
#include <memory>

#include "core/floats.hpp"
#include "gradwire/linalg.hpp"

// What a back end implements. Arguments arrive checked, and no output is empty.
namespace gradwire::linalg::detail {

/// A matrix of either layout. A stride of 0 repeats a row or a column.
template <class T>
struct Strided {
  T* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  GRADWIRE_HD T& operator()(std::int64_t row, std::int64_t column) const {
    return data[(row * row_stride) + (column * column_stride)];
  }
};

struct GemmInput {
  const float* data;
  int leading;
  bool transposed;
};

/// BLAS's own form: c is column-major and m x n, and k > 0.
struct GemmCall {
  int m;
  int n;
  int k;
  float alpha;
  GemmInput a;
  GemmInput b;
  float beta;
  float* c;
  int c_leading;
};

/// out is row-major.
struct ApplyCall {
  Binary op;
  std::int64_t rows;
  std::int64_t columns;
  Strided<const float> a;
  Strided<const float> b;  ///< Null if `scalar` stands in for it.
  float scalar;
  Strided<float> out;
};

struct SumColumnsCall {
  std::int64_t rows;
  std::int64_t columns;
  Strided<const float> a;
  Strided<float> out;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] static Backend& of(Context& context);

  virtual void gemm(const GemmCall& call) = 0;
  virtual void apply(const ApplyCall& call) = 0;
  virtual void sum_columns(const SumColumnsCall& call) = 0;
};

[[nodiscard]] std::unique_ptr<Backend> make_cpu_backend();
[[nodiscard]] std::unique_ptr<Backend> make_cuda_backend(Device device, Stream stream);

}  // namespace gradwire::linalg::detail
