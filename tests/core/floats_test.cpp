#include "core/floats.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace gradwire::test {
namespace {

/// Checks every finite value of T against IEEE 754's formula, and every midpoint for ties to even.
template <class T>
void check_all_values(int mantissa_bits, int bias) {
  const auto value_of = [&](int bits) {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = (bits & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  const int infinity = (2 * bias + 1) << mantissa_bits;
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    ASSERT_EQ(widen(T{static_cast<std::uint16_t>(bits)}), value);
    ASSERT_EQ(narrow<T>(-value).bits, bits | 0x8000);
    if (bits + 1 == infinity) break;
    const auto middle = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(narrow<T>(middle).bits, bits + (bits & 1));
    ASSERT_EQ(narrow<T>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<T>(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(widen(T{static_cast<std::uint16_t>(infinity)}), INFINITY);
  EXPECT_EQ(narrow<T>(3.4e38F).bits, infinity - 1);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(NAN))));
}

TEST(Floats, Float16FollowsIeee) { check_all_values<Float16>(10, 15); }

TEST(Floats, BFloat16FollowsIeee) { check_all_values<BFloat16>(7, 127); }

}  // namespace
}  // namespace gradwire::test
