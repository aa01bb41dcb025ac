#pragma once

// The conversion rule, for the CPU and the GPU. Every type is read into a Number and written from one, which
// takes 2 x 15 routines and not 15 x 15.

#include <cmath>
#include <limits>

#include "core/floats.hpp"

namespace gradwire {

/// Any element, exactly.
struct Number {
  bool is_integer = false;
  bool negative = false;
  std::uint64_t magnitude = 0;
  double real = 0;
  double imaginary = 0;
};

/// Laid out like std::complex, which device code cannot use.
template <class Part>
struct ComplexParts {
  Part real;
  Part imaginary;
};

template <class T>
inline constexpr bool is_complex = false;
template <class Part>
inline constexpr bool is_complex<ComplexParts<Part>> = true;

template <class T>
inline constexpr bool is_short_float = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

/// Returns what `body` does for a value of the element type. `dtype` is a known one.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Body>
GRADWIRE_HD auto with_element_type(DType dtype, Body body) {
  // clang-format off
  switch (dtype) {  // NOLINTBEGIN(bugprone-branch-clone): the arguments' types differ.
    case DType::float32: return body(float{});
    case DType::float16: return body(Float16{});
    case DType::bfloat16: return body(BFloat16{});
    case DType::float64: return body(double{});
    case DType::uint8: return body(std::uint8_t{});
    case DType::int32: return body(std::int32_t{});
    case DType::int8: return body(std::int8_t{});
    case DType::int16: return body(std::int16_t{});
    case DType::int64: return body(std::int64_t{});
    case DType::uint16: return body(std::uint16_t{});
    case DType::uint32: return body(std::uint32_t{});
    case DType::uint64: return body(std::uint64_t{});
    case DType::boolean: return body(bool{});
    case DType::complex64: return body(ComplexParts<float>{});
    default: return body(ComplexParts<double>{});
  }  // NOLINTEND(bugprone-branch-clone)
  // clang-format on
}

template <class T>
GRADWIRE_HD Number number_of(T value) {
  if constexpr (is_complex<T>) {
    return {.real = value.real, .imaginary = value.imaginary};
  } else if constexpr (is_short_float<T>) {
    return {.real = widen(value)};
  } else if constexpr (std::is_floating_point_v<T>) {
    return {.real = value};
  } else if constexpr (std::is_signed_v<T>) {
    const auto bits = static_cast<std::uint64_t>(std::int64_t{value});
    return {.is_integer = true, .negative = value < 0, .magnitude = value < 0 ? 0 - bits : bits};
  } else {
    return {.is_integer = true, .magnitude = value};
  }
}

GRADWIRE_HD Number read_number(const void* data, DType dtype, std::int64_t index) {
  if (dtype == DType::boolean) return number_of(static_cast<const std::uint8_t*>(data)[index] != 0);
  return with_element_type(
      dtype, [=](auto type) { return number_of(static_cast<const decltype(type)*>(data)[index]); });
}

/// The real part, ready for one rounding to T. For a T under 64 bits, an integer's lowest 11 bits shrink to
/// one that only tells whether any was set, so that the double is exact.
template <class T>
GRADWIRE_HD double real_part(const Number& number) {
  if (!number.is_integer) return number.real;
  std::uint64_t size = number.magnitude;
  if (sizeof(T) < sizeof(double) && size >> 53 != 0 && (size & 0x7FF) != 0) size = (size & ~0x7FFULL) | 0x800;
  return number.negative ? -static_cast<double>(size) : static_cast<double>(size);
}

/// Returns false if a finite value would become infinite.
template <class T>
GRADWIRE_HD bool round_real(double value, T& result) {
  const double size = std::fabs(value);
  const bool finite = size <= std::numeric_limits<double>::max();
  if constexpr (std::is_same_v<T, double>) {
    result = value;
    return true;
  } else if constexpr (std::is_same_v<T, float>) {
    result = static_cast<float>(value);
    return !finite || size < 0x1.FFFFFFp127;
  } else {
    constexpr bool brain = std::is_same_v<T, BFloat16>;
    auto single = static_cast<float>(value);
    if (magnitude_bits(single) == infinity_bits) {
      result = {static_cast<std::uint16_t>((value < 0 ? 0x8000U : 0U) | (brain ? 0x7F80U : 0x7C00U))};
      return !finite;
    }
    // An inexact float takes its odd neighbour, which is never a tie of the second rounding.
    if (finite && single != value) {
      single = float_of((bits_of(single) - (std::fabs(single) > size ? 1U : 0U)) | 1U);
    }
    result = narrow<T>(single);
    return !finite || size < (brain ? 0x1.FFp127 : 65520.0);
  }
}

/// Returns false if T has no place for the number.
template <class T>
GRADWIRE_HD bool round_number(Number number, T& result) {
  if constexpr (is_complex<T>) {
    return round_real(real_part<decltype(result.real)>(number), result.real) &&
           round_real(number.imaginary, result.imaginary);
  } else if constexpr (std::is_integral_v<T>) {
    if (!number.is_integer) {
      const double whole = std::rint(number.real);
      if (!(std::fabs(whole) < 0x1p64) || number.imaginary != 0) return false;
      number.negative = whole < 0;
      number.magnitude = static_cast<std::uint64_t>(std::fabs(whole));
    }
    constexpr auto highest = static_cast<std::uint64_t>(std::numeric_limits<T>::max());
    constexpr std::uint64_t deepest = std::is_signed_v<T> ? highest + 1 : 0;
    result = static_cast<T>(number.negative ? 0 - number.magnitude : number.magnitude);
    return number.magnitude <= (number.negative ? deepest : highest);
  } else {
    return round_real(real_part<T>(number), result) && number.imaginary == 0;
  }
}

GRADWIRE_HD bool fits(const Number& number, DType dtype) {
  return with_element_type(dtype, [&](auto result) { return round_number(number, result); });
}

/// The number fits.
GRADWIRE_HD void write_number(const Number& number, void* data, DType dtype, std::int64_t index) {
  with_element_type(dtype, [&](auto result) {
    round_number(number, result);
    static_cast<decltype(result)*>(data)[index] = result;
  });
}

}  // namespace gradwire
