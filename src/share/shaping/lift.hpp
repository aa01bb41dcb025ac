#pragma once

// The passes that take a tensor into scaled units and back. To lift coefficients is to multiply them by their
// directions. A job is a square tile, whose `block` counts down and `part` across, or one block of a tensor
// that is no matrix.

#include "share/shaping/matrix.hpp"

namespace gradwire::shaping {

struct LiftedTile {
  Panel<max_directions, tile_lines> left;
  Panel<max_directions, tile_lines> right;
  Panel<tile_lines, tile_lines> lifted;
  float factors[2][tile_lines];
  int live[tile_lines / rows_per_byte][tile_lines];

  /// Fetches the job's scales, or their inverses, and its part of the live mask.
  template <class Team>
  GRADWIRE_TEAM void prepare(const Team& team, const Matrix& matrix, Job job, bool inverse) {
    const auto fetch = [&](int axis, std::int64_t first, int count) {
      team.each(count, [&](std::int64_t line) {
        const float scale = scale_of(matrix.axes[axis].scales[first + line]);
        factors[axis][line] = inverse ? 1 / scale : scale;
      });
    };
    if (matrix.is_blocks()) {
      fetch(row_axis, job.block, 1);
      return;
    }
    const Tile tile = tile_of(matrix, job);
    fetch(row_axis, tile.top, tile.height);
    fetch(column_axis, tile.left, tile.width);
    team.template map<tile_lines>(
        mask_rows(tile), tile.width,
        [&](int row, int column) { return int{mask_byte(matrix, tile, row, column)}; },
        [&](int row, int column, int bits) { live[row][column] = bits; });
    if (tile.height == tile_lines && tile.width == tile_lines) return;
    left.clear(team);
    right.clear(team);
  }

  /// Lifts the given coefficients of the rows and of the columns into `lifted`.
  template <class Team>
  GRADWIRE_TEAM void lift(const Team& team, const Matrix& matrix, Job job, const float* of_rows,
                          const float* of_columns) {
    if (matrix.is_blocks()) return;
    lifted.clear(team);
    const Lines& rows = matrix.axes[row_axis];
    const Lines& columns = matrix.axes[column_axis];
    add_product(team, matrix, tile_of(matrix, job), columns.directions, of_rows, columns.basis);
    add_product(team, matrix, tile_of(matrix, job), rows.directions, rows.basis, of_columns);
  }

  /// Calls store(index, load(index), factor, lift) for each element of the job. `lifted` keeps what it
  /// returns.
  template <class Team, class Load, class Store>
  GRADWIRE_TEAM void visit(const Team& team, const Matrix& matrix, Job job, Load load, Store store) {
    if (matrix.is_blocks()) {
      const float factor = factors[row_axis][0];
      std::int64_t first = std::int64_t{job.block} * block_elements;
      for (int rest = part_of(matrix.elements, first, block_elements); rest > 0;) {
        const int width = part_of(rest, 0, team_lanes);
        team.template map<team_lanes>(
            rest / width, width,
            [=](int row, int column) { return load(first + (row * team_lanes) + column); },
            [=](int row, int column, auto loaded) {
              store(first + (row * team_lanes) + column, loaded, factor, 0.0F);
            });
        first += rest - (rest % width);
        rest %= width;
      }
      return;
    }
    const Tile tile = tile_of(matrix, job);
    const std::int64_t stride = matrix.axes[column_axis].count;
    const std::int64_t corner = (tile.top * stride) + tile.left;
    team.template map<tile_lines>(
        tile.height, tile.width, [=](int row, int column) { return load(corner + (row * stride) + column); },
        [=, this](int row, int column, auto loaded) {
          const bool is_live = ((live[row / rows_per_byte][column] >> (row % rows_per_byte)) & 1) != 0;
          const float share = lifted(row, column);
          lifted(row, column) =
              store(corner + (row * stride) + column, loaded,
                    factors[row_axis][row] * factors[column_axis][column], is_live ? share : 0.0F);
        });
  }

  /// Makes the elements live for which `lifted` is not zero. Each byte of the mask is cleared once in a
  /// while, at a step of its own, so that an element whose gradient has stopped becomes exactly zero again.
  template <class Team>
  GRADWIRE_TEAM void mark_live(const Team& team, const Matrix& matrix, Job job) {
    if (matrix.is_blocks()) return;
    const Tile tile = tile_of(matrix, job);
    const native::Word phase = matrix.axes[row_axis].progress->steps +
                               static_cast<native::Word>((tile.top / rows_per_byte) + tile.left);
    team.template map<tile_lines>(
        mask_rows(tile), tile.width,
        [&](int row, int column) {
          const int before = live[row][column];
          int bits = (phase + row + column) % live_steps == 0 ? 0 : before;
          for (int bit = 0; bit < rows_per_byte; ++bit)
            bits |= lifted((row * rows_per_byte) + bit, column) != 0 ? 1 << bit : 0;
          return bits;
        },
        [&](int row, int column, int bits) {
          mask_byte(matrix, tile, row, column) = static_cast<std::uint8_t>(bits);
        });
  }

 private:
  static constexpr int live_steps = 128;

  GRADWIRE_TEAM static Tile tile_of(const Matrix& matrix, Job job) {
    const std::int64_t top = std::int64_t{job.block} * tile_lines;
    const std::int64_t start = std::int64_t{job.part} * tile_lines;
    return {top, start, part_of(matrix.axes[row_axis].count, top, tile_lines),
            part_of(matrix.axes[column_axis].count, start, tile_lines)};
  }

  GRADWIRE_TEAM static int mask_rows(Tile tile) { return (tile.height + rows_per_byte - 1) / rows_per_byte; }

  GRADWIRE_TEAM static std::uint8_t& mask_byte(const Matrix& matrix, Tile tile, int row, int column) {
    return matrix
        .live[(((tile.top / rows_per_byte) + row) * matrix.axes[column_axis].count) + tile.left + column];
  }

  template <class Team>
  GRADWIRE_TEAM void add_product(const Team& team, const Matrix& matrix, Tile tile, int vectors,
                                 const float* down, const float* across) {
    if (vectors == 0) return;
    const auto load = [&](auto& panel, const float* values, std::int64_t stride, int count) {
      team.template map<tile_lines>(
          vectors, count, [&](int vector, int line) { return values[(vector * stride) + line]; },
          [&](int vector, int line, float value) { panel(vector, line) = value; });
    };
    load(left, down + tile.top, matrix.axes[row_axis].count, tile.height);
    load(right, across + tile.left, matrix.axes[column_axis].count, tile.width);
    team.add({lifted.view(), left.view().transposed(), right.view(), tile.height, tile.width, vectors});
  }
};

/// Divides the gradient and the residual by their scales, and takes from the residual what the side carries.
/// Their sum is then the remainder.
struct Subtract {
  using Scratch = LiftedTile;

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    struct Element {
      float gradient;
      float residual;
    };
    const Matrix matrix = step.matrices[job.matrix];
    const float unscale = step.status->loss_scale.inverse;
    float* residual = matrix.residual;
    scratch.prepare(team, matrix, job, true);
    scratch.lift(team, matrix, job, matrix.axes[row_axis].coefficients,
                 matrix.axes[column_axis].coefficients);
    with_gradient_type(matrix.dtype, [&](auto type) {
      using T = decltype(type);
      T* data = static_cast<T*>(matrix.data);
      scratch.visit(
          team, matrix, job, [=](std::int64_t index) { return Element{widen(data[index]), residual[index]}; },
          [=](std::int64_t index, Element element, float factor, float lift) {
            const float scaled = element.gradient * factor;
            const bool finite = magnitude_bits(element.gradient * unscale) < native::overflow_bits &&
                                magnitude_bits(scaled) < infinity_bits;
            const T kept = narrow<T>(finite ? scaled : float_of(nan_bits));
            // The residual also takes what a 16-bit type cannot hold of the scaled gradient.
            const float owed = (element.residual * factor) + (((scaled - widen(kept)) - lift) * unscale);
            data[index] = kept;
            residual[index] = finite ? native::clamped(owed, native::max_step_size) : 0;
            return 0.0F;
          });
    });
  }
};

/// Adds the side's rounding errors to the residual and its mean to the result, and multiplies both by their
/// scales. After a bucket that is not finite it does nothing, since rollback replaces the residual.
struct Restore {
  using Scratch = LiftedTile;

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    if (step.failed()) return;
    const Matrix matrix = step.matrices[job.matrix];
    const float unscale = step.status->loss_scale.inverse;
    float* residual = matrix.residual;
    scratch.prepare(team, matrix, job, false);
    scratch.lift(team, matrix, job, matrix.axes[row_axis].errors, matrix.axes[column_axis].errors);
    scratch.visit(
        team, matrix, job, [=](std::int64_t index) { return residual[index]; },
        [=](std::int64_t index, float left, float scale, float lift) {
          return residual[index] = native::clamped((left + lift) * scale, native::max_step_size);
        });
    scratch.lift(team, matrix, job, matrix.axes[row_axis].coefficients,
                 matrix.axes[column_axis].coefficients);
    with_gradient_type(matrix.dtype, [&](auto type) {
      using T = decltype(type);
      T* data = static_cast<T*>(matrix.data);
      scratch.visit(
          team, matrix, job, [=](std::int64_t index) { return widen(data[index]); },
          [=](std::int64_t index, float remainder, float scale, float lift) {
            constexpr bool half = std::is_same_v<T, Float16>;
            const float result = (remainder + lift) * scale;
            const float held = native::clamped(result, half ? 65504.0F : 0x1.fffffep127F);
            data[index] = narrow<T>(held);
            if (half && held != result) residual[index] += (result - held) * unscale;
            return remainder;
          });
    });
    scratch.mark_live(team, matrix, job);
  }
};

}  // namespace gradwire::shaping
