#pragma once

// What the formats of array files share: each is a header, and then the elements without gaps.

#include <string>

#include "core/fail.hpp"
#include "gradwire/array_file.hpp"

namespace gradwire::array_file {

using Shape = std::vector<std::int64_t>;

/// What a header says.
struct Layout {
  ArrayFormat format = ArrayFormat::npy;
  DType dtype = DType::float32;
  bool swap_bytes = false;  ///< The file's byte order is not this machine's.
  Shape shape;
  Shape strides;  ///< In elements. They reach each element of the data once.
  std::int64_t elements = 0;
  std::int64_t data_offset = 0;
};

/// A header of any format lies within so many bytes. NumPy and ND4J write a few hundred.
inline constexpr std::int64_t max_header_bytes = 1 << 17;
inline constexpr std::size_t max_dimensions = 64;

/// Data that is converted, swapped or on a GPU passes through host memory in pieces of this size.
inline constexpr std::int64_t chunk_elements = 1 << 18;

/// Blames the file. The reader adds its name.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(ErrorCode::bad_message, parts...);
}

/// The product of the dimensions. Negative if one is, if there are too many, or if the size in bytes would
/// come near 2^63.
[[nodiscard]] std::int64_t count_elements(const Shape& shape);

/// For a shape that count_elements accepts. A dimension of 0 counts as 1.
[[nodiscard]] Shape c_strides(const Shape& shape);
[[nodiscard]] Shape fortran_strides(const Shape& shape);

/// As Python prints a tuple: "()", "(3,)" or "(3, 4)".
[[nodiscard]] std::string format_tuple(const Shape& values);

/// A short, printable quotation of bytes from a file.
[[nodiscard]] std::string quote(std::string_view bytes);

/// Reverses the bytes of each number in a CPU view. A complex element is two numbers.
void swap_bytes(View view);

[[nodiscard]] inline bool is_complex_type(DType dtype) {
  return dtype == DType::complex64 || dtype == DType::complex128;
}

}  // namespace gradwire::array_file
