#pragma once

#include "linalg/backend.hpp"

namespace gradwire::linalg::detail {

/// An argument that was found to be a float32 matrix on the context's device, inside its storage. Errors
/// start with the names of the routine and the argument.
class Operand {
 public:
  Operand(const Context& context, const char* routine, const char* name, ConstMatrix matrix);

  void require_shape(std::int64_t rows, std::int64_t columns) const;
  void require_apart_from(const Operand& other) const;
  void require_same_or_apart_from(const Operand& other) const;
  /// For BLAS, which counts in int.
  void require_int_sizes() const;

 private:
  const char* routine_;
  const char* name_;
  ConstMatrix matrix_;
  std::int64_t extent_ = 0;  // Elements from the first to the last, padding included.
};

/// A single row or column gets a stride of 0, so that it can be repeated.
template <class Void>
[[nodiscard]] auto strided(const BasicMatrix<Void>& matrix) {
  const bool by_rows = matrix.layout == Layout::row_major;
  const std::int64_t row_stride = by_rows ? matrix.leading : 1;
  const std::int64_t column_stride = by_rows ? 1 : matrix.leading;
  auto* data = matrix.storage.template as<float>();
  return Strided<std::remove_pointer_t<decltype(data)>>{data, matrix.rows > 1 ? row_stride : 0,
                                                        matrix.columns > 1 ? column_stride : 0};
}

}  // namespace gradwire::linalg::detail
