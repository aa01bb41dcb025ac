#include "linalg/operand.hpp"

#include <algorithm>
#include <limits>

#include "core/fail.hpp"
#include "memory/overlaps.hpp"

namespace gradwire::linalg::detail {

constexpr auto invalid = ErrorCode::invalid_argument;

Operand::Operand(const Context& context, const char* routine, const char* name, ConstMatrix matrix)
    : routine_(routine), name_(name), matrix_(matrix) {
  const auto refuse = [&](const auto&... why) { fail(invalid, routine, ": ", name, why...); };
  const ConstView storage = matrix.storage;
  if (storage.device != context.device()) {
    refuse(" is on ", name_of(storage.device), ", but the context is on ", name_of(context.device()));
  }
  if (storage.dtype != DType::float32) refuse(" must be float32, not ", name_of(storage.dtype));
  if (matrix.rows < 0 || matrix.columns < 0) refuse(" cannot be ", matrix.rows, " x ", matrix.columns);

  const bool by_rows = matrix.layout == Layout::row_major;
  const std::int64_t lines = by_rows ? matrix.rows : matrix.columns;
  const std::int64_t length = by_rows ? matrix.columns : matrix.rows;
  const std::int64_t least = std::max<std::int64_t>(1, length);
  if (matrix.leading < least) refuse(" has leading dimension ", matrix.leading, ", but needs ", least);
  if (lines == 0 || length == 0) return;

  if (storage.data == nullptr) refuse(" is null");
  if (length > storage.size || lines - 1 > (storage.size - length) / matrix.leading) {
    refuse(" is ", matrix.rows, " x ", matrix.columns, " with leading dimension ", matrix.leading,
           ", which does not fit in its ", storage.size, " elements");
  }
  extent_ = ((lines - 1) * matrix.leading) + length;
}

void Operand::require_shape(std::int64_t rows, std::int64_t columns) const {
  if (matrix_.rows != rows || matrix_.columns != columns) {
    fail(invalid, routine_, ": ", name_, " must be ", rows, " x ", columns, ", not ", matrix_.rows, " x ",
         matrix_.columns);
  }
}

void Operand::require_apart_from(const Operand& other) const {
  if (extent_ == 0 || other.extent_ == 0) return;
  if (overlap(matrix_.storage.slice(0, extent_), other.matrix_.storage.slice(0, other.extent_))) {
    fail(invalid, routine_, ": ", name_, " overlaps ", other.name_);
  }
}

void Operand::require_same_or_apart_from(const Operand& other) const {
  const auto mine = strided(matrix_);
  const auto theirs = strided(other.matrix_);
  const bool same = mine.data == theirs.data && mine.row_stride == theirs.row_stride &&
                    mine.column_stride == theirs.column_stride;
  if (!same) require_apart_from(other);
}

void Operand::require_int_sizes() const {
  const std::int64_t largest = std::max({matrix_.rows, matrix_.columns, matrix_.leading});
  if (largest > std::numeric_limits<int>::max()) {
    fail(invalid, routine_, ": ", name_, " has a size or leading dimension of ", largest,
         "; the limit is 2^31 - 1");
  }
}

}  // namespace gradwire::linalg::detail
