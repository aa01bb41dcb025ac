#pragma once

#include "share/shaping/matrix.hpp"

namespace gradwire::shaping {

/// What a pass needs to know of a patch's rows and columns.
template <int Width>
struct PatchLines {
  Grid<float, 1, patch_rows> rows;  ///< Their scales, or the inverses of those.
  Grid<float, 1, Width> columns;
  Grid<int, 1, Width> mask;  ///< Their bytes of the live mask.

  [[nodiscard]] GRADWIRE_TEAM float factor(int row, int column) const {
    return rows(0, row) * columns(0, column);
  }
  [[nodiscard]] GRADWIRE_TEAM float if_live(int row, int column, float value) const {
    return (mask(0, column) & (1 << row)) != 0 ? value : 0;
  }
};

/// A square of up to tile_lines rows and columns of a matrix, or one block laid out as such a square.
class Tile {
 public:
  /// `down` and `across` count tiles, or `down` counts blocks.
  GRADWIRE_TEAM Tile(const Matrix& matrix, std::int64_t down, std::int64_t across)
      : matrix_(matrix),
        is_block_(matrix.is_blocks()),
        top_(down * tile_lines),
        left_(across * tile_lines),
        stride_(is_block_ ? tile_lines : matrix.axes[column_axis].count) {
    static_assert(tile_lines * tile_lines == block_elements);
  }

  [[nodiscard]] GRADWIRE_TEAM std::int64_t first_line(int axis) const {
    return axis == row_axis ? top_ : left_;
  }
  [[nodiscard]] GRADWIRE_TEAM int count(int axis) const {
    return is_block_ ? tile_lines : part_of(matrix_.axes[axis].count, first_line(axis), tile_lines);
  }

  [[nodiscard]] GRADWIRE_TEAM Window<float> residual() const { return in(matrix_.residual); }
  template <class T>
  [[nodiscard]] GRADWIRE_TEAM Window<T> data() const {
    return in(static_cast<T*>(matrix_.data));
  }

  template <int Width>
  [[nodiscard]] GRADWIRE_TEAM auto load_data(Patch<Width> patch) const {
    if (matrix_.dtype == DType::float32) return patch.load(data<float>());
    if (matrix_.dtype == DType::bfloat16) return patch.load(data<BFloat16>());
    return patch.load(data<Float16>());
  }

  /// No element of a block is live. A GPU waits here for all earlier loads, so call it after those.
  template <bool Inverse, int Width>
  [[nodiscard]] GRADWIRE_TEAM PatchLines<Width> lines(Patch<Width> patch) const {
    const Lines& rows = matrix_.axes[row_axis];
    const Lines& columns = matrix_.axes[column_axis];
    const auto unchanged = [](auto value) { return int{value}; };
    const auto factor = [](LogScale log) { return Inverse ? 1 / scale_of(log) : scale_of(log); };
    PatchLines<Width> lines{};
    if (is_block_) {
      const float of_block = factor(rows.scales[top_ / tile_lines]);
      lines.rows.each([&](int /*row*/, int at) { lines.rows(0, at) = of_block; });
      lines.columns.each([&](int /*row*/, int at) { lines.columns(0, at) = 1; });
      return lines;
    }
    const auto down =
        rows.window(rows.scales, 1, top_ + patch.top, patch_rows).template load<1, patch_rows>(unchanged);
    const auto across =
        columns.window(columns.scales, 1, left_ + patch.left, Width).template load<1, Width>(unchanged);
    lines.mask = mask(patch).template load<1, Width>(unchanged);
    down.each([&](int /*row*/, int at) { lines.rows(0, at) = factor(down(0, at)); });
    across.each([&](int /*row*/, int at) { lines.columns(0, at) = factor(across(0, at)); });
    return lines;
  }

  template <int Width>
  [[nodiscard]] GRADWIRE_TEAM Window<std::uint8_t> mask(Patch<Width> patch) const {
    const std::int64_t row = (top_ + patch.top) / rows_per_byte;
    return matrix_.axes[column_axis].window(matrix_.live + (row * stride_), 1, left_ + patch.left, Width);
  }

 private:
  template <class T>
  [[nodiscard]] GRADWIRE_TEAM Window<T> in(T* values) const {
    const std::int64_t first = (top_ * stride_) + left_;
    return {values + first, stride_, part_of(stride_, left_, tile_lines), matrix_.elements - first};
  }

  const Matrix& matrix_;
  bool is_block_;
  std::int64_t top_;
  std::int64_t left_;
  std::int64_t stride_;
};

}  // namespace gradwire::shaping
