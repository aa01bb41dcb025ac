#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "gradwire/view.hpp"

namespace gradwire::linalg {

enum class Layout : std::uint8_t { row_major, column_major };

/// A matrix in memory that someone else owns. Routines check that it lies inside `storage`, and never touch
/// the padding between its rows or columns.
template <class Void>
struct BasicMatrix {
  BasicView<Void> storage;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  Layout layout = Layout::row_major;
  std::int64_t leading = 1;  ///< Elements from one row to the next, or in column_major from one column.

  /// The same memory, read the other way.
  [[nodiscard]] BasicMatrix transposed() const {
    const Layout other = layout == Layout::row_major ? Layout::column_major : Layout::row_major;
    return {storage, columns, rows, other, leading};
  }

  template <class To, class = std::enable_if_t<std::is_same_v<To, const void> && !std::is_const_v<Void>>>
  operator BasicMatrix<To>() const {
    return {storage, rows, columns, layout, leading};
  }
};

using Matrix = BasicMatrix<void>;
using ConstMatrix = BasicMatrix<const void>;

/// A matrix without padding at the start of `storage`.
template <class Void>
[[nodiscard]] BasicMatrix<Void> matrix_of(BasicView<Void> storage, std::int64_t rows, std::int64_t columns,
                                          Layout layout = Layout::row_major) {
  return {storage, rows, columns, layout,
          std::max<std::int64_t>(1, layout == Layout::row_major ? columns : rows)};
}

}  // namespace gradwire::linalg
