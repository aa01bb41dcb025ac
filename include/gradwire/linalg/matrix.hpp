#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gradwire/view.hpp"

#pragma GCC visibility push(default)

// Vectors and matrices in memory that someone else owns. Routines check that each lies inside its `storage`,
// and never touch what lies between its elements.
namespace gradwire::linalg {

enum class Layout : std::uint8_t { row_major, column_major };

/// A half of a square matrix, with the diagonal.
enum class Triangle : std::uint8_t { lower, upper };

template <class Void>
struct BasicMatrix;

namespace detail {

template <class From, class To>
concept AddsConst = std::is_same_v<From, void> && std::is_same_v<To, const void>;

[[nodiscard]] std::int64_t offset_of_block(const BasicMatrix<const void>& matrix, std::int64_t row,
                                           std::int64_t column, std::int64_t rows, std::int64_t columns);

}  // namespace detail

/// Element i is storage[i * stride].
template <class Void>
struct BasicVector {
  BasicView<Void> storage;
  std::int64_t size = 0;
  std::int64_t stride = 1;  ///< At least 1.

  template <class To>
    requires detail::AddsConst<Void, To>
  operator BasicVector<To>() const {
    return {storage, size, stride};
  }
};

/// Element (i, j) is storage[i * leading + j], or in column_major storage[j * leading + i].
template <class Void>
struct BasicMatrix {
  BasicView<Void> storage;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Layout layout = Layout::row_major;
  std::int64_t leading = 1;

  /// The same memory, read the other way.
  [[nodiscard]] BasicMatrix transposed() const {
    const Layout other = layout == Layout::row_major ? Layout::column_major : Layout::row_major;
    return {storage, columns, rows, other, leading};
  }

  /// The `height` x `width` elements from (top, left) on. Throws if they are not inside this matrix.
  [[nodiscard]] BasicMatrix block(std::int64_t top, std::int64_t left, std::int64_t height,
                                  std::int64_t width) const {
    const std::int64_t offset = detail::offset_of_block(*this, top, left, height, width);
    return {storage.slice(offset, storage.size - offset), height, width, layout, leading};
  }

  [[nodiscard]] BasicVector<Void> row(std::int64_t index) const {
    return {block(index, 0, 1, columns).storage, columns, layout == Layout::row_major ? 1 : leading};
  }

  [[nodiscard]] BasicVector<Void> column(std::int64_t index) const {
    return {block(0, index, rows, 1).storage, rows, layout == Layout::row_major ? leading : 1};
  }

  template <class To>
    requires detail::AddsConst<Void, To>
  operator BasicMatrix<To>() const {
    return {storage, rows, columns, layout, leading};
  }
};

/// A matrix that is zero but for the diagonal, `below` diagonals under it and `above` over it. Element (i, j)
/// is storage[i * leading + below + j - i], or in column_major storage[j * leading + above + i - j].
template <class Void>
struct BasicBanded {
  BasicView<Void> storage;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t below = 0;
  std::int64_t above = 0;
  Layout layout = Layout::row_major;
  std::int64_t leading = below + above + 1;

  template <class To>
    requires detail::AddsConst<Void, To>
  operator BasicBanded<To>() const {
    return {storage, rows, columns, below, above, layout, leading};
  }
};

/// One triangle of an `order` x `order` matrix, without gaps: row after row, or column after column.
template <class Void>
struct BasicPacked {
  BasicView<Void> storage;
  std::int64_t order = 0;
  Triangle triangle = Triangle::lower;
  Layout layout = Layout::row_major;

  template <class To>
    requires detail::AddsConst<Void, To>
  operator BasicPacked<To>() const {
    return {storage, order, triangle, layout};
  }
};

using Vector = BasicVector<void>;
using ConstVector = BasicVector<const void>;
using Matrix = BasicMatrix<void>;
using ConstMatrix = BasicMatrix<const void>;
using Banded = BasicBanded<void>;
using ConstBanded = BasicBanded<const void>;
using Packed = BasicPacked<void>;
using ConstPacked = BasicPacked<const void>;

/// All of `storage`.
template <class Void>
[[nodiscard]] BasicVector<Void> vector_of(BasicView<Void> storage) {
  return {storage, storage.size, 1};
}

/// A matrix without padding at the start of `storage`.
template <class Void>
[[nodiscard]] BasicMatrix<Void> matrix_of(BasicView<Void> storage, std::int64_t rows, std::int64_t columns,
                                          Layout layout = Layout::row_major) {
  return {storage, rows, columns, layout,
          std::max<std::int64_t>(1, layout == Layout::row_major ? columns : rows)};
}

/// The vector as a matrix of one column.
template <class Void>
[[nodiscard]] BasicMatrix<Void> matrix_of(BasicVector<Void> vector) {
  return {vector.storage, vector.size, 1, Layout::row_major, vector.stride};
}

}  // namespace gradwire::linalg

#pragma GCC visibility pop
