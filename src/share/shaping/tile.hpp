#pragma once

#include "share/shaping/matrix.hpp"

namespace gradwire::shaping {

/// The scales of a patch's lines, or their inverses.
template <int Width>
struct PatchScales {
  Grid<float, 1, patch_rows> rows;
  Grid<float, 1, Width> columns;

  GRADWIRE_TEAM float operator()(int row, int column) const { return rows(0, row) * columns(0, column); }
};

/// A patch's bytes of the live mask.
template <int Width>
struct PatchMask {
  Grid<int, 1, Width> bytes;

  GRADWIRE_TEAM bool operator()(int row, int column) const { return (bytes(0, column) & (1 << row)) != 0; }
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
  [[nodiscard]] GRADWIRE_TEAM int rows() const {
    return is_block_ ? tile_lines : part_of(matrix_.axes[row_axis].count, top_, tile_lines);
  }

  [[nodiscard]] GRADWIRE_TEAM Window<float> residual() const { return in(matrix_.residual); }
  template <class T>
  [[nodiscard]] GRADWIRE_TEAM Window<T> data() const {
    return in(static_cast<T*>(matrix_.data));
  }

  template <class Team>
  GRADWIRE_TEAM void prefetch(const Team& team, bool with_residual) const {
    matrix_.dtype == DType::float32 ? team.prefetch(data<float>()) : team.prefetch(data<Float16>());
    if (with_residual) team.prefetch(residual());
  }

  template <int Width>
  [[nodiscard]] GRADWIRE_TEAM auto load_data(Patch<Width> patch) const {
    if (matrix_.dtype == DType::float32) return patch.load(data<float>());
    return matrix_.dtype == DType::bfloat16 ? patch.load(data<BFloat16>()) : patch.load(data<Float16>());
  }

  template <bool Inverse, int Width>
  [[nodiscard]] GRADWIRE_TEAM PatchScales<Width> scales(Patch<Width> patch) const {
    const auto read = [](LogScale log) { return Inverse ? 1 / scale_of(log) : scale_of(log); };
    const Lines& rows = matrix_.axes[row_axis];
    const Lines& columns = matrix_.axes[column_axis];
    if (!is_block_) {
      return {rows.window(rows.scales, 1, top_ + patch.top, patch_rows).template load<1, patch_rows>(read),
              columns.window(columns.scales, 1, left_ + patch.left, Width).template load<1, Width>(read)};
    }
    PatchScales<Width> scales;
    const float of_block = read(rows.scales[top_ / tile_lines]);
    scales.rows.each([&](int row, int column) { scales.rows(row, column) = of_block; });
    scales.columns.each([&](int row, int column) { scales.columns(row, column) = 1; });
    return scales;
  }

  /// No element of a block is live.
  template <int Width>
  [[nodiscard]] GRADWIRE_TEAM PatchMask<Width> live(Patch<Width> patch) const {
    if (is_block_) return {};
    return {mask(patch).template load<1, Width>([](std::uint8_t byte) { return int{byte}; })};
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
