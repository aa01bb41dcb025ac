#pragma once

// How shaping sees a tensor. It follows from the tensor alone, so it outlasts any plan and any budget.

#include <array>

#include "gradwire/codec.hpp"

namespace gradwire::shaping {

inline constexpr int row_axis = 0;
inline constexpr int column_axis = 1;
inline constexpr int max_directions = 32;
/// A tensor that is no matrix is cut into blocks of this length, which stand for its rows.
inline constexpr int block_elements = 4096;
/// These are the places of the flags in a side. Each axis has one for bursts.
inline constexpr int burst_flags = 1;
inline constexpr int full_flag = 3;

/// A line is a row or a column.
struct Axis {
  std::int64_t lines = 0;
  std::int64_t scales = 0;  ///< One for each line, or none.
  int directions = 0;       ///< Each has an entry for each line.

  [[nodiscard]] std::int64_t entries() const { return directions * lines; }
};

struct Geometry {
  explicit Geometry(const TensorSpec& tensor);

  [[nodiscard]] bool is_matrix() const { return axes[column_axis].lines > 0; }
  /// A single block has nothing to be compared with.
  [[nodiscard]] bool has_side() const { return axes[row_axis].scales > 0; }
  /// Each line of an axis has one along each direction of the other axis.
  [[nodiscard]] std::int64_t coefficients(int axis) const {
    return axes[1 - axis].directions * axes[axis].lines;
  }
  /// The side is what travels beside the remainder: a unit, flags, zeros that align the coefficients, both
  /// axes' wishes for their scales, and their coefficients. A flag is the unit or 0, and says that the rows
  /// have a burst, that the columns have, or that the gradient has no zeros. Blocks have only the first.
  /// The size decides into which segments a side is cut, so stored histories depend on it.
  [[nodiscard]] std::int64_t side_elements() const;

  std::array<Axis, 2> axes;
};

/// It does not depend on the tensors' order.
[[nodiscard]] std::uint64_t hash_of_geometries(std::span<const TensorSpec> tensors);

}  // namespace gradwire::shaping
