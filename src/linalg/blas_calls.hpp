#pragma once

#include <array>

#include "linalg/backend.hpp"

// CBLAS and cuBLAS take the same arguments in the same order, so each call is written once, for both.
namespace gradwire::linalg::detail {

/// A routine's functions for float32, float64, complex64 and complex128.
template <class S, class D, class C, class Z>
struct Family {
  S s;
  D d;
  C c;
  Z z;

  /// Calls `body` with the function for `dtype`.
  template <class Body>
  auto with(DType dtype, const Body& body) const {
    if (dtype == DType::float32) return body(s);
    if (dtype == DType::float64) return body(d);
    return dtype == DType::complex64 ? body(c) : body(z);
  }
};

template <class S, class D, class C, class Z>
Family(S, D, C, Z) -> Family<S, D, C, Z>;

/// Becomes the pointer that a function takes. Outputs arrive here from views that are not const.
struct Address {
  const void* data;

  template <class T>
  operator T*() const {
    return static_cast<T*>(const_cast<void*>(data));
  }
};

/// A scalar in the precision of a type. It becomes its real part, or a pointer to both parts.
class Coefficient {
 public:
  Coefficient(Scalar value, DType dtype)
      : doubles_{value.real(), value.imag()},
        floats_{static_cast<float>(value.real()), static_cast<float>(value.imag())},
        is_double_(real_type_of(dtype) == DType::float64) {}

  operator float() const { return floats_[0]; }
  operator double() const { return doubles_[0]; }

  template <class T>
  operator const T*() const {
    return Address{is_double_ ? static_cast<const void*>(doubles_.data()) : floats_.data()};
  }

 private:
  alignas(16) std::array<double, 2> doubles_;
  std::array<float, 2> floats_;
  bool is_double_;
};

/// A Library has a Family for each routine, `code` for the enums, and a way to call each kind of routine.
template <class Library>
void call_blas(const Library& library, const BlasCall& call) {
  const auto run = [&](const auto& family, const auto&... arguments) {
    family.with(call.dtype, [&](auto function) { library.call_on_matrix(function, arguments...); });
  };
  const auto run_on_vectors = [&](const auto& family, const auto&... arguments) {
    family.with(call.dtype, [&](auto function) { library.call_on_vectors(function, arguments...); });
  };
  const auto reduce = [&](const auto& family, const auto&... arguments) {
    family.with(call.dtype,
                [&](auto function) { library.reduce(function, Address{call.result}, arguments...); });
  };
  const auto op = Library::code(call.op);
  const auto triangle = Library::code(call.triangle);
  const auto diagonal = Library::code(call.diagonal);
  const Coefficient alpha(call.alpha, call.dtype);
  const Coefficient beta(call.beta, call.dtype);
  const Address a{call.a.data};
  const Address x{call.x.data};
  const Address y{call.y.data};
  const int m = call.m;
  const int n = call.n;
  const int k = call.k;
  const int lda = call.a.step;
  const int incx = call.x.step;
  const int incy = call.y.step;

  switch (call.routine) {
    case BlasRoutine::axpy:
      return run_on_vectors(Library::axpy, n, alpha, x, incx, y, incy);
    case BlasRoutine::dotu:
      return reduce(Library::dotu, n, x, incx, y, incy);
    case BlasRoutine::dotc:
      return reduce(Library::dotc, n, x, incx, y, incy);
    case BlasRoutine::nrm2:
      return reduce(Library::nrm2, n, x, incx);
    case BlasRoutine::gemv:
      return run(Library::gemv, op, m, n, alpha, a, lda, x, incx, beta, y, incy);
    case BlasRoutine::gbmv:
      return run(Library::gbmv, op, m, n, call.below, call.above, alpha, a, lda, x, incx, beta, y, incy);
    case BlasRoutine::hemv:
      return run(Library::hemv, triangle, n, alpha, a, lda, x, incx, beta, y, incy);
    case BlasRoutine::hbmv:
      return run(Library::hbmv, triangle, n, k, alpha, a, lda, x, incx, beta, y, incy);
    case BlasRoutine::hpmv:
      return run(Library::hpmv, triangle, n, alpha, a, x, incx, beta, y, incy);
    case BlasRoutine::trmv:
      return run(Library::trmv, triangle, op, diagonal, n, a, lda, x, incx);
    case BlasRoutine::tbmv:
      return run(Library::tbmv, triangle, op, diagonal, n, k, a, lda, x, incx);
    case BlasRoutine::tpmv:
      return run(Library::tpmv, triangle, op, diagonal, n, a, x, incx);
    case BlasRoutine::trsv:
      return run(Library::trsv, triangle, op, diagonal, n, a, lda, x, incx);
    case BlasRoutine::tbsv:
      return run(Library::tbsv, triangle, op, diagonal, n, k, a, lda, x, incx);
    case BlasRoutine::tpsv:
      return run(Library::tpsv, triangle, op, diagonal, n, a, x, incx);
    case BlasRoutine::geru:
      return run(Library::geru, m, n, alpha, x, incx, y, incy, a, lda);
    case BlasRoutine::her:
      return run(Library::her, triangle, n, alpha, x, incx, a, lda);
    case BlasRoutine::hpr:
      return run(Library::hpr, triangle, n, alpha, x, incx, a);
    case BlasRoutine::her2:
      return run(Library::her2, triangle, n, alpha, x, incx, y, incy, a, lda);
    case BlasRoutine::hpr2:
      return run(Library::hpr2, triangle, n, alpha, x, incx, y, incy, a);
    case BlasRoutine::gemm:
      return run(Library::gemm, op, Library::code(call.op_b), m, n, k, alpha, a, lda, Address{call.b.data},
                 call.b.step, beta, Address{call.c.data}, call.c.step);
  }
}

}  // namespace gradwire::linalg::detail
