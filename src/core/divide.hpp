#pragma once

#include <cstdint>

// For host code, and counts that are not negative.
namespace gradwire {

[[nodiscard]] constexpr std::int64_t divide_up(std::int64_t count, std::int64_t divisor) {
  return (count + divisor - 1) / divisor;
}

[[nodiscard]] constexpr std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return divide_up(count, multiple) * multiple;
}

}  // namespace gradwire
