#pragma once

// The .npy format, apart from files: magic, version, header length, and a Python dictionary as text.

#include "arrays/files/layout.hpp"

namespace gradwire::array_file {

[[nodiscard]] bool is_npy(std::string_view start);

/// `start` is the first max_header_bytes of a file that is_npy, or all of a shorter one. Throws
/// ErrorCode::bad_message. Elements of two raw bytes are bfloat16 if the options say so, and else refused.
[[nodiscard]] Layout parse_npy_header(std::string_view start, const ArrayReadOptions& options);

/// All that precedes the data of an array in C order and this machine's byte order. Throws
/// ErrorCode::invalid_argument for a type that NumPy lacks.
[[nodiscard]] std::string format_npy_header(const Shape& shape, DType dtype);

}  // namespace gradwire::array_file
