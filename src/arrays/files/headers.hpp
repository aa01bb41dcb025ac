#pragma once

// The headers of array files, as bytes. Reading and writing the files is left to others.

#include "arrays/files/layout.hpp"

namespace gradwire::array_file {

// In ND4J's streams, a record is an allocation mode, a count, a type and the elements, all
// big-endian. A buffer stream is one record. An array stream is a record of its shape, and one of its data.
// Up to ND4J 0.4, an array has a plain header in place of the first record: the rank, the sizes and the
// strides as int32, and the texts "float" or "double", and "real" or "complex". The earliest have bare
// elements after it.

[[nodiscard]] bool is_nd4j(std::string_view start);

/// "DataSet.save" or "MultiDataSet.save" for a file that starts as theirs do, and else empty.
[[nodiscard]] std::string_view nd4j_data_set_writer(std::string_view start);

/// `start` is the first max_header_bytes of a file that is_nd4j, or all of a shorter one. Throws
/// ErrorCode::bad_message.
[[nodiscard]] Layout parse_nd4j_header(std::string_view start, std::int64_t file_bytes);

/// All that precedes the data of an array in C order. Throws ErrorCode::invalid_argument for a type or a
/// shape that the format has no place for.
[[nodiscard]] std::string format_nd4j_header(const Shape& shape, DType dtype, ArrayFormat format);

// NumPy's files.

[[nodiscard]] bool is_npy(std::string_view start);

/// `start` is the first max_header_bytes of a file that is_npy, or all of a shorter one. Throws
/// ErrorCode::bad_message. Elements of two raw bytes are bfloat16 if the options say so, and else refused.
[[nodiscard]] Layout parse_npy_header(std::string_view start, const ArrayReadOptions& options);

/// All that precedes the data of an array in C order and this machine's byte order. Throws
/// ErrorCode::invalid_argument for a type that NumPy lacks.
[[nodiscard]] std::string format_npy_header(const Shape& shape, DType dtype);

}  // namespace gradwire::array_file
