#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#pragma GCC visibility push(default)

namespace gradwire {

/// The numbers are stored in files, and never change.
enum class DType : std::uint8_t {
  float32 = 0,
  float16 = 1,
  bfloat16 = 2,
  float64 = 3,
  uint8 = 4,
  int32 = 5,
  int8 = 6,
  int16 = 7,
  int64 = 8,
  uint16 = 9,
  uint32 = 10,
  uint64 = 11,
  boolean = 12,  ///< One byte, 0 or 1.
  complex64 = 13,
  complex128 = 14,
};

/// Storage for the 16-bit floating-point types. Conversions to them round to nearest, ties to even.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

namespace detail {

template <class... Types>
struct TypeList {
  static constexpr std::array<std::uint8_t, sizeof...(Types)> sizes{sizeof(Types)...};

  /// The number of types if T is not among them.
  template <class T>
  static constexpr std::size_t index = [] {
    std::size_t before = 0;
    static_cast<void>(((std::is_same_v<T, Types> || (++before, false)) || ...));
    return before;
  }();
};

/// In the order of DType.
using ElementTypes = TypeList<float, Float16, BFloat16, double, std::uint8_t, std::int32_t, std::int8_t,
                              std::int16_t, std::int64_t, std::uint16_t, std::uint32_t, std::uint64_t, bool,
                              std::complex<float>, std::complex<double>>;

[[noreturn]] void refuse_dtype(DType dtype);

}  // namespace detail

[[nodiscard]] inline std::size_t size_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= detail::ElementTypes::sizes.size()) detail::refuse_dtype(dtype);
  return detail::ElementTypes::sizes[index];
}

[[nodiscard]] std::string_view name_of(DType dtype);

/// std::byte counts as uint8.
template <class T>
[[nodiscard]] constexpr DType dtype_of() {
  using Plain = std::remove_cv_t<T>;
  constexpr std::size_t index =
      detail::ElementTypes::index<std::conditional_t<std::is_same_v<Plain, std::byte>, std::uint8_t, Plain>>;
  static_assert(index < detail::ElementTypes::sizes.size(), "not an element type");
  return static_cast<DType>(index);
}

}  // namespace gradwire

#pragma GCC visibility pop
