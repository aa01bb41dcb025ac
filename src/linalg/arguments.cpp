#include "linalg/arguments.hpp"

#include <algorithm>
#include <limits>

#include "memory/checks.hpp"

namespace gradwire::linalg::detail {
namespace {

constexpr std::int64_t int_limit = std::numeric_limits<int>::max();

bool is_among(DType dtype, Types types) {
  if (dtype == DType::float16 || dtype == DType::bfloat16) return types == Types::gemm_inputs;
  if (is_complex(dtype)) return types != Types::real;
  return dtype == DType::float32 || dtype == DType::float64;
}

const char* names_of(Types types) {
  if (types == Types::real) return "float32 or float64";
  if (types == Types::real_or_complex) return "float32, float64, complex64 or complex128";
  return "float16, bfloat16, float32, float64, complex64 or complex128";
}

void require_leading(const Operand& operand, std::int64_t leading, std::int64_t least) {
  if (leading < least) operand.refuse(" has leading dimension ", leading, ", but needs ", least);
}

}  // namespace

std::int64_t offset_of_block(const ConstMatrix& matrix, std::int64_t row, std::int64_t column,
                             std::int64_t rows, std::int64_t columns) {
  const auto inside = [](std::int64_t first, std::int64_t count, std::int64_t size) {
    return first >= 0 && count >= 0 && first <= size && count <= size - first;
  };
  if (!inside(row, rows, matrix.rows) || !inside(column, columns, matrix.columns)) {
    fail(ErrorCode::invalid_argument, rows, " x ", columns, " elements at (", row, ", ", column,
         ") are outside a matrix of ", matrix.rows, " x ", matrix.columns);
  }
  if (rows == 0 || columns == 0) return 0;
  const bool by_rows = matrix.layout == Layout::row_major;
  std::int64_t offset = 0;
  if (__builtin_mul_overflow(by_rows ? row : column, matrix.leading, &offset) ||
      __builtin_add_overflow(offset, by_rows ? column : row, &offset) || offset < 0 ||
      offset >= matrix.storage.size) {
    fail(ErrorCode::invalid_argument, "with leading dimension ", matrix.leading, ", element (", row, ", ",
         column, ") is outside the matrix's ", matrix.storage.size, " elements");
  }
  return offset;
}

void Operand::require_shape(std::int64_t rows, std::int64_t columns) const {
  if (rows_ != rows || columns_ != columns) {
    refuse(" must be ", rows, " x ", columns, ", not ", rows_, " x ", columns_);
  }
}

void Operand::require_size(std::int64_t size) const {
  if (rows_ != size) refuse(" must have size ", size, ", not ", rows_);
}

void Operand::require_square() const {
  if (rows_ != columns_) refuse(" must be square, not ", rows_, " x ", columns_);
}

void Operand::require_apart_from(const Operand& other) const {
  if (overlap(span_, other.span_)) refuse(" overlaps ", other.name_);
}

Operand Arguments::check(const char* name, ConstMatrix matrix, std::optional<DType> dtype) {
  Operand operand = start(name, matrix.storage, matrix.rows, matrix.columns, dtype);
  check_choice("layout", matrix.layout, Layout::column_major);
  const ConstMatrix lines = matrix.layout == Layout::row_major ? matrix : matrix.transposed();
  require_leading(operand, matrix.leading, std::max<std::int64_t>(1, lines.columns));
  place(operand, matrix.storage, {lines.rows, lines.columns}, matrix.leading);
  limit(operand, "a size or leading dimension", std::max(lines.rows, matrix.leading));
  return operand;
}

Operand Arguments::check(const char* name, ConstVector vector, std::optional<DType> dtype) {
  Operand operand = start(name, vector.storage, vector.size, 1, dtype);
  if (vector.stride < 1) operand.refuse(" has stride ", vector.stride, ", but needs at least 1");
  place(operand, vector.storage, {vector.size, 1}, vector.stride);
  limit(operand, "a span or stride", std::max(operand.span_.size, vector.stride));
  return operand;
}

Operand Arguments::check(const char* name, ConstBanded matrix) {
  Operand operand = start(name, matrix.storage, matrix.rows, matrix.columns, {});
  check_choice("layout", matrix.layout, Layout::column_major);
  if (matrix.below < 0 || matrix.above < 0) {
    operand.refuse(" cannot have ", matrix.below, " diagonals below and ", matrix.above, " above");
  }
  limit(operand, "a size or leading dimension",
        std::max({matrix.rows, matrix.columns, matrix.below, matrix.above, matrix.leading}));
  const std::int64_t width = matrix.below + matrix.above + 1;
  require_leading(operand, matrix.leading, width);
  const std::int64_t lines = matrix.layout == Layout::row_major ? matrix.rows : matrix.columns;
  place(operand, matrix.storage, {lines, width}, matrix.leading);
  return operand;
}

Operand Arguments::check(const char* name, ConstPacked matrix) {
  Operand operand = start(name, matrix.storage, matrix.order, matrix.order, {});
  check_choice("layout", matrix.layout, Layout::column_major);
  limit(operand, "an order", matrix.order);
  const std::int64_t size = matrix.order * (matrix.order + 1) / 2;
  limit(operand, "a span", size);
  place(operand, matrix.storage, {size, 1}, 1);
  return operand;
}

Operand Arguments::check(const char* name, ConstView view, DType dtype, std::int64_t size) {
  const Operand operand = check(name, vector_of(view), dtype);
  operand.require_size(size);
  return operand;
}

void Arguments::check(const char* name, Scalar scalar) const {
  if (scalar.imag() != 0 && !is_complex(dtype())) {
    fail(ErrorCode::invalid_argument, routine_, ": ", name, " must be real for ", name_of(dtype()), ", not ",
         scalar);
  }
}

Operand Arguments::start(const char* name, ConstView storage, std::int64_t rows, std::int64_t columns,
                         std::optional<DType> dtype) {
  const Operand operand(routine_, name, rows, columns);
  if (storage.device != device_) {
    operand.refuse(" is on ", name_of(storage.device), ", but the context is on ", name_of(device_));
  }
  if (!dtype_) {
    if (!is_among(storage.dtype, types_)) {
      operand.refuse(" must be ", names_of(types_), ", not ", name_of(storage.dtype));
    }
    dtype_ = storage.dtype;
  }
  if (const DType wanted = dtype.value_or(*dtype_); storage.dtype != wanted) {
    operand.refuse(" must be ", name_of(wanted), ", not ", name_of(storage.dtype));
  }
  if (rows < 0 || columns < 0) operand.refuse(" cannot be ", rows, " x ", columns);
  return operand;
}

void Arguments::place(Operand& operand, ConstView storage, Extent extent, std::int64_t leading) const {
  if (operand.rows_ == 0 || operand.columns_ == 0) return;
  if (storage.data == nullptr) operand.refuse(" is null");
  // A misaligned access would end every use of the GPU in this process.
  const std::size_t alignment = size_of(device_.is_cuda() ? storage.dtype : real_type_of(storage.dtype));
  if (address_of(storage) % alignment != 0) operand.refuse(" is not aligned to ", alignment, " bytes");
  if (extent.length > storage.size || extent.lines - 1 > (storage.size - extent.length) / leading) {
    operand.refuse(" is ", operand.rows_, " x ", operand.columns_, " with a stride of ", leading,
                   ", which does not fit in its ", storage.size, " elements");
  }
  operand.span_ = storage.slice(0, ((extent.lines - 1) * leading) + extent.length);
}

void Arguments::limit(const Operand& operand, const char* what, std::int64_t size) const {
  if (sizes_ == Sizes::int32 && size > int_limit) {
    operand.refuse(" has ", what, " of ", size, "; the limit is 2^31 - 1");
  }
}

}  // namespace gradwire::linalg::detail
