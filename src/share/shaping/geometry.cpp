#include "share/shaping/geometry.hpp"

#include <algorithm>

#include "core/divide.hpp"
#include "core/hash.hpp"

namespace gradwire::shaping {
namespace {

/// Fewer elements say too little about their line's scale.
constexpr std::int64_t min_lines = 8;

/// The rows of the squarest matrix that two groups of the tensor's sizes make.
std::int64_t squarest_rows(const TensorSpec& tensor) {
  std::int64_t best = 1;
  std::int64_t rows = 1;
  for (const std::int64_t size : tensor.shape) {
    rows *= size;
    if (std::min(rows, tensor.elements / rows) > std::min(best, tensor.elements / best)) best = rows;
  }
  return best;
}

/// An axis that is both long and much the longer, such as a vocabulary, gets no directions. Its lines come
/// and go, and directions would spread noise over those that have no gradient.
Axis axis_of(std::int64_t lines, std::int64_t across) {
  const bool is_vocabulary = lines > 2048 && lines > 6 * across;
  return {lines, lines,
          is_vocabulary ? 0 : static_cast<int>(std::min<std::int64_t>(lines / 4, max_directions))};
}

}  // namespace

Geometry::Geometry(const TensorSpec& tensor) {
  const std::int64_t blocks = divide_up(tensor.elements, block_elements);
  axes[row_axis] = {.lines = blocks, .scales = blocks > 1 ? blocks : 0};
  if (blocks <= 1) return;
  const std::int64_t rows = squarest_rows(tensor);
  const std::int64_t columns = tensor.elements / rows;
  if (std::min(rows, columns) >= min_lines) axes = {axis_of(rows, columns), axis_of(columns, rows)};
}

std::int64_t Geometry::side_elements() const {
  if (!has_side()) return 0;
  const int last_flag = is_matrix() ? full_flag : burst_flags + row_axis;
  return round_up(last_flag + 1 + axes[row_axis].scales + axes[column_axis].scales, 4) +
         coefficients(row_axis) + coefficients(column_axis);
}

std::uint64_t hash_of_geometries(std::span<const TensorSpec> tensors) {
  std::uint64_t sum = 0;
  for (const TensorSpec& tensor : tensors) {
    const Geometry geometry(tensor);
    const auto& [rows, columns] = geometry.axes;
    const std::array<std::int64_t, 4> sizes{rows.lines, columns.lines, rows.directions, columns.directions};
    sum += hash_in<std::int64_t>(hash_in<char>(empty_hash, tensor.name), sizes);
  }
  return sum;
}

}  // namespace gradwire::shaping
