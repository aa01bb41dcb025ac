#pragma once

// What happens to one element, with the same bits on the CPU and the GPU.

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "encode/nd4j/format.hpp"

namespace gradwire::nd4j {

/// The type in which values of type T are compared and added.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
GRADWIRE_HD Wide<T> wide(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    return widen(value);
  }
}

/// To nearest, ties to even. Unlike narrow, it overflows to infinity.
template <class T>
GRADWIRE_HD T rounded(Wide<T> value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    constexpr bool brain = std::is_same_v<T, BFloat16>;
#ifdef __CUDA_ARCH__
    return {brain ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                  : __half_as_ushort(__float2half_rn(value))};
#else
    constexpr float overflow = brain ? 0x1.FFp127F : 65520.0F;
    T result = narrow<T>(value);
    // Infinity follows the largest finite value.
    if (std::fabs(value) >= overflow) ++result.bits;
    return result;
#endif
  }
}

template <class T>
GRADWIRE_HD T plus(T value, Wide<T> addend) {
  return rounded<T>(wide(value) + addend);
}

/// Raises `peak` to the size of `value`, if that is finite.
template <class Real>
GRADWIRE_HD Real raised(Real peak, Real value) {
  const Real size = std::fabs(value);
  return size > peak && size < static_cast<Real>(INFINITY) ? size : peak;
}

/// `share` of the peak as a valid threshold. It is not above the peak unless that is subnormal or zero.
GRADWIRE_HD float relative_threshold(double peak, double share) {
  const double wanted = peak * share;
  if (wanted <= FLT_MIN) return FLT_MIN;
  if (wanted >= FLT_MAX) return FLT_MAX;
  const auto nearest = static_cast<float>(wanted);
  return nearest > peak ? float_of(bits_of(nearest) - 1) : nearest;
}

/// Both formats start as a bitmap, made in the one pass that also updates the values.
///
/// That pass cannot know which hits a limit will cut off. It takes the step from each hit all the same, and
/// those past the limit get it back. Where that would not restore the bits, the step is put off: the value
/// stays whole and gets the high flag alone, for which a list has no other use.
template <class T>
struct Rule {
  Wide<T> threshold;
  Wide<T> half;  ///< NaN for a list, so that nothing reaches it.
  bool limited;

  GRADWIRE_HD Rule(float size, Format format, bool has_limit)
      : threshold(size),
        half(format == Format::bitmap ? threshold / 2 : float_of(nan_bits)),
        limited(has_limit) {}

  /// Returns the element's flags, as those of element 0.
  GRADWIRE_HD Word mark(T& value) const {
    const Wide<T> before = wide(value);
    const bool whole = std::fabs(before) >= threshold;
    const bool high = before <= -threshold || before <= -half;
    const Wide<T> step = whole ? std::copysign(threshold, before) : -half;
    const T after = plus(value, -step);
    const bool put_off = limited && whole && wide(plus(after, step)) != before;
    if ((whole || high) && !put_off) value = after;
    return (whole && !put_off ? low_flag : 0) | (high || put_off ? high_flag : 0);
  }
};

/// Finishes a marked hit of a list, now that its place is known. Returns whether its entry is negative.
template <class T>
GRADWIRE_HD bool settle(T* value, bool low, bool high, bool sent, Wide<T> threshold) {
  if (low == sent) return high;
  const bool negative = low ? high : wide(*value) < 0;
  *value = plus(*value, negative == sent ? threshold : -threshold);
  return negative;
}

/// Calls `body` with a value of the element type of `dtype`, which must be a floating-point type.
template <class Body>
void with_value_type(DType dtype, Body body) {
  if (dtype == DType::float64) {
    body(double{});
  } else if (dtype == DType::float32) {
    body(float{});
  } else if (dtype == DType::bfloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

}  // namespace gradwire::nd4j
