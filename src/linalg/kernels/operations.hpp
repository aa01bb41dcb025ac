#pragma once

#include <cmath>

#include "linalg/kernels/pack.hpp"

#ifdef __CUDACC__
#define GRADWIRE_HD_OUTLINED __host__ __device__ __attribute__((noinline))
#else
#define GRADWIRE_HD_OUTLINED __attribute__((noinline))
#endif

// The element-wise operations. Each makes a pack of the output from packs of the inputs. A GPU chooses the
// operation once a pack, which costs nothing beside memory and keeps the kernels few. The CPU chooses outside
// its loop: with_constant calls `body` with an equal operation whose fields the compiler knows.
namespace gradwire::linalg::detail {

/// a, or the scalar. b is the scalar too.
struct CopyPack {
  Copying copying;

  template <class T>
  GRADWIRE_HD Pack<T> operator()(Pack<T> a, const Pack<T>& b, Place place) const {
    for (int i = 0; i < Pack<T>::size; ++i) {
      T& value = a.values[i];
      const T factor = b.values[i];
      const std::int64_t under_diagonal = place.position + i - place.line;
      if constexpr (gradwire::is_complex<T>) {
        if (copying.conjugate) value.imaginary = -value.imaginary;
        if (copying.hermitian && under_diagonal == 0) value.imaginary = 0;
        if (copying.scale) {
          value = {(value.real * factor.real) - (value.imaginary * factor.imaginary),
                   (value.real * factor.imaginary) + (value.imaginary * factor.real)};
        }
      } else if (copying.scale) {
        value *= factor;
      }
      if (copying.hermitian &&
          (copying.triangle == Triangle::lower ? under_diagonal < 0 : under_diagonal > 0)) {
        value = T{};
      }
    }
    return a;
  }

  void with_constant(const auto& body) const {
    if (copying.conjugate || copying.scale || copying.hermitian) return body(*this);
    body(CopyPack{});
  }
};

template <class T, class Function>
GRADWIRE_HD Pack<T> each(Pack<T> a, const Pack<T>& b, Function function) {
  for (int i = 0; i < Pack<T>::size; ++i) a.values[i] = function(a.values[i], b.values[i]);
  return a;
}

/// Not inlined: a kernel calls it from several places, and the functions are long.
template <class T>
GRADWIRE_HD_OUTLINED Pack<T> evaluate(Unary op, Pack<T> a) {
  // clang-format off
  switch (op) {
    case Unary::sin: return each(a, a, [](T x, T) { return std::sin(x); });
    case Unary::cos: return each(a, a, [](T x, T) { return std::cos(x); });
    case Unary::tan: return each(a, a, [](T x, T) { return std::tan(x); });
    case Unary::asin: return each(a, a, [](T x, T) { return std::asin(x); });
    case Unary::acos: return each(a, a, [](T x, T) { return std::acos(x); });
    case Unary::atan: return each(a, a, [](T x, T) { return std::atan(x); });
    case Unary::sinh: return each(a, a, [](T x, T) { return std::sinh(x); });
    case Unary::cosh: return each(a, a, [](T x, T) { return std::cosh(x); });
    case Unary::tanh: return each(a, a, [](T x, T) { return std::tanh(x); });
    case Unary::asinh: return each(a, a, [](T x, T) { return std::asinh(x); });
    case Unary::acosh: return each(a, a, [](T x, T) { return std::acosh(x); });
    default: return each(a, a, [](T x, T) { return std::atanh(x); });
  }
  // clang-format on
}

struct UnaryPack {
  Unary op;

  template <class T>
  GRADWIRE_HD Pack<T> operator()(const Pack<T>& a, const Pack<T>& /*b*/, Place /*place*/) const {
    return evaluate(op, a);
  }

  void with_constant(const auto& body) const { body(*this); }
};

template <class T>
GRADWIRE_HD bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression): both compilers take this test in any code.
}

/// NaN if either is.
template <class T>
GRADWIRE_HD T larger_of(T a, T b) {
  const T larger = a > b ? a : b;
  return is_nan(a) ? a : larger;
}

struct BinaryPack {
  Binary op;

  template <class T>
  GRADWIRE_HD Pack<T> operator()(const Pack<T>& a, const Pack<T>& b, Place /*place*/) const {
    // clang-format off
    switch (op) {
      case Binary::add: return each(a, b, [](T x, T y) { return x + y; });
      case Binary::subtract: return each(a, b, [](T x, T y) { return x - y; });
      case Binary::multiply: return each(a, b, [](T x, T y) { return x * y; });
      case Binary::divide: return each(a, b, [](T x, T y) { return x / y; });
      case Binary::max: return each(a, b, [](T x, T y) { return larger_of(x, y); });
      default: return each(a, b, [](T x, T y) { return y > 0 ? x : T{}; });
    }
    // clang-format on
  }

  void with_constant(const auto& body) const {
    const auto when = [&](Binary constant) {
      if (op == constant) body(BinaryPack{constant});
    };
    when(Binary::add);
    when(Binary::subtract);
    when(Binary::multiply);
    when(Binary::divide);
    when(Binary::max);
    when(Binary::where_positive);
  }
};

}  // namespace gradwire::linalg::detail
