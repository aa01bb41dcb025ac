#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "gradwire/codec.hpp"

namespace gradwire::fuzz {

/// Precedes the messages in an input of native_message, and gives what their reader must know.
struct NativePrefix {
  std::array<std::uint16_t, 2> lengths;
  std::uint8_t budget;
  std::uint8_t result_type;

  [[nodiscard]] double bits() const { return (budget + 1) / 8.0; }
  [[nodiscard]] std::vector<TensorSpec> tensors(DType dtype) const {
    return {{"a", lengths[0], dtype}, {"b", lengths[1], dtype}};
  }
};

}  // namespace gradwire::fuzz
