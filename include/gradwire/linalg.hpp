#pragma once

#include <cstdint>
#include <memory>

#include "gradwire/matrix.hpp"

// Routines on float32 matrices of either layout. They are ordered by the context's stream, never wait for the
// GPU, and allocate nothing. A wrong device, type or shape is an error that names the argument. Two operands
// overlap if the ranges from their first to their last element do.
namespace gradwire::linalg {

namespace detail {
class Backend;
}

/// Where routines run: one device and one stream. On a GPU it owns a cuBLAS handle and that handle's scratch
/// memory, so making or destroying one may wait for the device. One thread uses a context at a time.
class Context {
 public:
  Context(Device device, Stream stream);
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  ~Context();

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }

 private:
  friend class detail::Backend;

  Device device_;
  Stream stream_;
  std::unique_ptr<detail::Backend> backend_;
};

/// How many threads gemm uses on the CPU. OpenBLAS keeps one count for the whole process.
void set_cpu_threads(int threads);

/// c = alpha * a * b + beta * c, in full float32 (no TF32). If beta is 0, c is not read. c must not overlap
/// a or b. Sizes and leading dimensions are below 2^31.
void gemm(Context& context, double alpha, ConstMatrix a, ConstMatrix b, double beta, Matrix c);

enum class Binary : std::uint8_t {
  add,
  multiply,
  max,             ///< NaN if either is NaN.
  where_positive,  ///< a where b > 0, and 0 elsewhere.
};

/// out = op(a, b), element by element. b may also be one row or one column, which is repeated. out is either
/// the very same matrix as an input, or does not overlap it.
void apply(Context& context, Binary op, ConstMatrix a, ConstMatrix b, Matrix out);
void apply(Context& context, Binary op, ConstMatrix a, double b, Matrix out);

/// Sets the single row `out` to the sums of a's columns, added in float64 from the top down, so that every
/// device gives the same bits. out must not overlap a.
void sum_columns(Context& context, ConstMatrix a, Matrix out);

}  // namespace gradwire::linalg
