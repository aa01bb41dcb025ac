#pragma once

// Bit casts and 16-bit conversions that give the same bits on the CPU and the GPU.

#include <cstdint>
#include <cstring>

#include "gradwire/dtype.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define GRADWIRE_HD __host__ __device__ __forceinline__
#else
#define GRADWIRE_HD inline
#endif

namespace gradwire {

inline constexpr std::uint32_t infinity_bits = 0x7F800000U;
inline constexpr std::uint32_t nan_bits = 0x7FC00000U;
inline constexpr float largest_float16 = 65504;

GRADWIRE_HD std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

GRADWIRE_HD float float_of(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

/// The bits of |value|. They order as the magnitudes do, with NaN above infinity.
GRADWIRE_HD std::uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7FFFFFFFU; }

GRADWIRE_HD float widen(float value) { return value; }

GRADWIRE_HD float widen(BFloat16 value) { return float_of(std::uint32_t{value.bits} << 16); }

GRADWIRE_HD float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const std::uint32_t sign = std::uint32_t{value.bits & 0x8000U} << 16;
  const std::uint32_t rest = std::uint32_t{value.bits & 0x7FFFU} << 13;
  if (rest >= (0x7C00U << 13)) return float_of(sign | infinity_bits | rest);
  return float_of(sign | bits_of(float_of(rest) * 0x1p112F));
#endif
}

/// Rounds to nearest, ties to even. Anything but NaN stops at the type's largest finite value, so that a
/// rounding error cannot look like an overflow.
template <class T>
GRADWIRE_HD T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    constexpr bool brain = std::is_same_v<T, BFloat16>;
    constexpr std::uint32_t largest = brain ? 0x7F7F0000U : 0x477FE000U;
#ifdef __CUDA_ARCH__
    if (fabsf(value) > float_of(largest)) value = copysignf(float_of(largest), value);
    return {brain ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                  : __half_as_ushort(__float2half_rn(value))};
#else
    const std::uint32_t sign = (bits_of(value) >> 16) & 0x8000U;
    std::uint32_t size = magnitude_bits(value);
    if (size > infinity_bits) return {0x7FFF};  // The GPU's NaN.
    if (size > largest) size = largest;
    if constexpr (brain) {
      size = (size + 0x7FFFU + ((size >> 16) & 1U)) >> 16;
    } else if (size < 0x38800000U) {
      // Adding one half leaves a subnormal float16, correctly rounded, in the low bits.
      size = bits_of(float_of(size) + 0.5F) - bits_of(0.5F);
    } else {
      size = (size - 0x38000000U + 0xFFFU + ((size >> 13) & 1U)) >> 13;
    }
    return {static_cast<std::uint16_t>(sign | size)};
#endif
  }
}

GRADWIRE_HD bool is_gradient_type(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float16 || dtype == DType::bfloat16;
}

/// Calls `body` with a value of the element type of `dtype`, which must be a gradient type.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <class Body>
GRADWIRE_HD void with_gradient_type(DType dtype, Body body) {
  if (dtype == DType::float32) {
    body(float{});
  } else if (dtype == DType::bfloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

}  // namespace gradwire
