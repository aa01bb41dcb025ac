#pragma once

// The .npy format, apart from files: magic, version, header length, and a Python dictionary as text.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/dtype.hpp"

namespace gradwire::npy {

struct Header {
  DType dtype = DType::float32;
  bool swap_bytes = false;  ///< The file's byte order is not this machine's.
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
  std::int64_t elements = 0;
  std::int64_t data_offset = 0;
};

/// NumPy writes a few hundred bytes at most for an array of floats.
inline constexpr std::int64_t max_header_bytes = 1 << 17;

/// `start` is the first max_header_bytes of a file, or all of a shorter one. Throws ErrorCode::bad_message.
[[nodiscard]] Header parse_header(std::string_view start);

/// All that precedes the data of an array in C order and this machine's byte order.
[[nodiscard]] std::string format_header(std::span<const std::int64_t> shape, DType dtype);

/// The product of the dimensions. Negative if one is, if there are more than NumPy allows, or if the size in
/// bytes would come near 2^63.
[[nodiscard]] std::int64_t count_elements(std::span<const std::int64_t> shape);

/// As Python prints a tuple: "()", "(3,)" or "(3, 4)".
[[nodiscard]] std::string format_tuple(std::span<const std::int64_t> values);

}  // namespace gradwire::npy
