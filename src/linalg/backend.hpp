#pragma once

#include <cstdint>
#include <memory>

#include "gradwire/linalg.hpp"
#include "gradwire/workspace.hpp"

// What a back end implements. Arguments arrive checked. BLAS and the solvers get column-major matrices that
// are not empty, and Op::adjoint only with a complex type.
namespace gradwire::linalg::detail {

/// A matrix with its leading dimension, or a vector with its stride.
struct Array {
  const void* data = nullptr;
  int step = 1;
};

/// On real types the Hermitian routines are the symmetric ones, and geru is ger.
// clang-format off
enum class BlasRoutine : std::uint8_t {
  axpy, dotu, dotc, nrm2,
  gemv, gbmv, hemv, hbmv, hpmv,
  trmv, tbmv, tpmv, trsv, tbsv, tpsv,
  geru, her, hpr, her2, hpr2,
  gemm,
};
// clang-format on

/// The fields have BLAS's names, and each routine reads those that it has there.
struct BlasCall {
  BlasRoutine routine;
  DType dtype;  ///< The inputs' type. Only gemm on a GPU gets a 16-bit type.
  Op op = Op::none;
  Op op_b = Op::none;
  Triangle triangle = Triangle::lower;
  Diagonal diagonal = Diagonal::stored;
  int m = 0;
  int n = 0;
  int k = 0;
  int below = 0;
  int above = 0;
  Scalar alpha;
  Scalar beta;
  Array a;
  Array b;
  Array c;
  Array x;
  Array y;
  void* result = nullptr;
};

enum class SolverRoutine : std::uint8_t { getrf, getrs, syev };

struct SolverCall {
  SolverRoutine routine;
  DType dtype;
  int rows = 0;
  int columns = 0;
  Array a;
  const std::int64_t* pivots = nullptr;
  Op op = Op::none;
  Array b;
  int right_sides = 0;
  Triangle triangle = Triangle::lower;
  bool vectors = false;
  void* values = nullptr;
};

/// Element (line, position) is data[line * line_stride + position * step]. A stride of 0 repeats.
struct Lines {
  const void* data = nullptr;
  std::int64_t line_stride = 0;
  std::int64_t step = 0;
};

struct Extent {
  std::int64_t lines = 0;
  std::int64_t length = 0;
};

/// How a copy changes what it copies.
struct Copying {
  bool conjugate = false;
  bool scale = false;  ///< By the call's scalar.
  /// Zeroes all but `triangle` and the real parts of the diagonal. Lines are then columns.
  bool hermitian = false;
  Triangle triangle = Triangle::lower;
};

/// out is not empty.
struct MapCall {
  enum class Kind : std::uint8_t { copy, unary, binary };

  Kind kind;
  Copying copying;
  Unary unary = Unary::sin;
  Binary binary = Binary::add;
  Scalar scalar;  ///< Stands in for an input whose data is null.
  DType dtype = DType::float32;
  Extent extent;
  Lines a;
  Lines b;
  Lines out;
};

/// The elements from `low` to `high`, or all others, and then NaN too. The bounds are of the elements' type.
struct Interval {
  double low = 0;
  double high = 0;
  bool outside = false;
};

/// a may be empty.
struct FoldCall {
  enum class Kind : std::uint8_t { sum, min, max, max_magnitude, count };

  Kind kind;
  bool skip_nans = false;
  Interval counted;
  DType dtype = DType::float32;
  Extent extent;
  Lines a;
  View result;  ///< float32, float64 or int64.
};

/// Lines are rows. There is at least one column.
struct SumColumnsCall {
  DType dtype;
  Extent extent;
  Lines a;
  Lines out;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;
};

class Blas : public Backend {
 public:
  virtual void run(const BlasCall& call) = 0;
};

class Solver : public Backend {
 public:
  /// Waits, and returns LAPACK's info.
  [[nodiscard]] virtual int run(const SolverCall& call, Workspace& workspace, Workspace& host_workspace) = 0;
};

class Kernels : public Backend {
 public:
  virtual void map(const MapCall& call) = 0;
  virtual void fold(const FoldCall& call, Workspace& workspace) = 0;
  virtual void sum_columns(const SumColumnsCall& call) = 0;
};

[[nodiscard]] std::unique_ptr<Blas> make_cpu_blas();
[[nodiscard]] std::unique_ptr<Solver> make_cpu_solver();
[[nodiscard]] std::unique_ptr<Kernels> make_cpu_kernels();
[[nodiscard]] std::unique_ptr<Blas> make_cuda_blas(Device device, Stream stream);
[[nodiscard]] std::unique_ptr<Solver> make_cuda_solver(Device device, Stream stream);
[[nodiscard]] std::unique_ptr<Kernels> make_cuda_kernels(Device device, Stream stream);

[[nodiscard]] constexpr bool is_complex(DType dtype) {
  return dtype == DType::complex64 || dtype == DType::complex128;
}

[[nodiscard]] constexpr DType real_type_of(DType dtype) {
  if (dtype == DType::complex64) return DType::float32;
  return dtype == DType::complex128 ? DType::float64 : dtype;
}

}  // namespace gradwire::linalg::detail
