#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace gradwire {

enum class DType : std::uint8_t { float32 = 0, float16 = 1, bfloat16 = 2, float64 = 3, uint8 = 4, int32 = 5 };

/// Storage for the 16-bit floating-point types. Conversions to them round to nearest, ties to even.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

[[nodiscard]] std::size_t size_of(DType dtype);
[[nodiscard]] std::string_view name_of(DType dtype);

template <class T>
[[nodiscard]] constexpr DType dtype_of() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<U, Float16>) {
    return DType::float16;
  } else if constexpr (std::is_same_v<U, BFloat16>) {
    return DType::bfloat16;
  } else if constexpr (std::is_same_v<U, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<U, std::int32_t>) {
    return DType::int32;
  } else {
    static_assert(std::is_same_v<U, std::uint8_t> || std::is_same_v<U, std::byte>, "not an element type");
    return DType::uint8;
  }
}

}  // namespace gradwire
