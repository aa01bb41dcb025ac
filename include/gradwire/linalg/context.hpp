#pragma once

#include <complex>
#include <cstdint>
#include <memory>

#include "gradwire/linalg/matrix.hpp"

#pragma GCC visibility push(default)

// Every routine is ordered by its context's stream. It waits for that stream exactly if it returns a value,
// or says so. Its operands lie on the context's device and share one type. A wrong device, type or shape is
// an error that names the argument and changes nothing. An output must not overlap another operand, unless
// the routine says so; operands overlap if the ranges from their first to their last element do.
namespace gradwire::linalg {

namespace detail {
class [[gnu::visibility("hidden")]] Engine;
}

/// It is rounded to the operands' type. With real operands, an imaginary part is an error.
using Scalar = std::complex<double>;

/// What a routine makes of a matrix before it uses it. The adjoint is the conjugate transpose.
enum class Op : std::uint8_t { none, transpose, adjoint };

/// Where routines run: one device and one stream. It owns the libraries' handles and a workspace that grows
/// to what the routines need, so only the first call of a size allocates. On a GPU that call, and making or
/// destroying a context, may wait for the whole device. One thread uses a context at a time.
class Context {
 public:
  Context(Device device, Stream stream);
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  ~Context();

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }

 private:
  friend class detail::Engine;

  Device device_;
  Stream stream_;
  std::unique_ptr<detail::Engine> engine_;
};

/// How many threads BLAS and the solvers use on the CPU. OpenBLAS keeps one count for the whole process.
void set_cpu_threads(int threads);

}  // namespace gradwire::linalg

#pragma GCC visibility pop
