#pragma once

#include "share/shaping/matrix.hpp"

namespace gradwire::shaping {

/// A stride that keeps rows aligned, and spreads a column over the banks of shared memory.
inline constexpr int direction_stride = max_directions + 4;

GRADWIRE_HD native::Word scrambled(native::Word one, native::Word other) {
  native::Word bits = (one * 0x9E3779B1U) ^ (other * 0x85EBCA6BU);
  bits = (bits ^ (bits >> 15)) * 0x2C1B3C6DU;
  return (bits ^ (bits >> 12)) * 0x297A2D39U;
}

/// Stands in for the coefficients of a direction that has yet to be found: +1 or -1, alike on all ranks.
GRADWIRE_HD float probe(native::Word step, int direction, std::int64_t line) {
  return (scrambled(static_cast<native::Word>(line), (step * max_directions) + direction) >> 31) != 0 ? -1.0F
                                                                                                      : 1.0F;
}

/// Measures each line's energy, and multiplies the scaled lines by vectors of the other axis.
///
/// Before the exchange those are the directions, and the products are the coefficients of the gradient and
/// the residual together. After it they are the mean coefficients, and the products pull this axis's
/// directions toward the results: a step of the power iteration.
///
/// A job is one part of a block of tile_lines lines, or one block of a tensor that is no matrix.
template <bool OfResults>
struct Project {
  static constexpr int depth = 32;  ///< The elements of each line that are taken at a time.
  static constexpr auto measured = OfResults ? &Energies::result : &Energies::gradient;

  struct Scratch {
    // These two hold a tile as it lies in memory, with a column of padding.
    float values[(tile_lines * depth) + tile_lines];
    float squares[(tile_lines * depth) + tile_lines];
    Panel<depth, direction_stride> vectors;
    Panel<tile_lines, direction_stride> products;
    float inverse_scales[2][tile_lines];
  };

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    if (OfResults && step.failed()) return;
    const Matrix matrix = step.matrices[job.matrix];
    if (matrix.is_blocks()) {
      with_gradient_type(matrix.dtype, [&](auto type) {
        measure_block(team, matrix, static_cast<const decltype(type)*>(matrix.data), job.block);
      });
    } else if (job.axis == row_axis) {
      project<row_axis>(team, scratch, matrix, job);
    } else {
      project<column_axis>(team, scratch, matrix, job);
    }
  }

 private:
  struct Element {
    float gradient;
    float residual;
    int live;
  };

  template <class Team, class T>
  GRADWIRE_TEAM void measure_block(const Team& team, const Matrix& matrix, const T* data, int block) const {
    const std::int64_t first = std::int64_t{block} * block_elements;
    const float unscale = step.status->loss_scale.inverse;
    const float energy = team.sum(part_of(matrix.elements, first, block_elements), [&](std::int64_t index) {
      const float value = widen(data[first + index]) * unscale;
      return value * value;
    });
    team.each(1, [&](std::int64_t /*index*/) { matrix.axes[row_axis].energies[block].*measured = energy; });
  }

  /// Puts the scaled elements into `values`, and adds squares for the energies to `squares`.
  template <int Axis, int Columns, class Team, class T>
  GRADWIRE_TEAM void load_tile(const Team& team, Scratch& scratch, const Matrix& matrix, const T* data,
                               Tile tile) const {
    const float unscale = step.status->loss_scale.inverse;
    const std::int64_t stride = matrix.axes[column_axis].count;
    const T* values = data + (tile.top * stride) + tile.left;
    const float* residuals = matrix.residual + (tile.top * stride) + tile.left;
    const std::uint8_t* live = matrix.live + (tile.top / rows_per_byte * stride) + tile.left;
    team.template map<Columns>(
        tile.height, tile.width,
        [=](int row, int column) {
          const std::int64_t index = (row * stride) + column;
          if (OfResults) return Element{widen(values[index]), 0, 0};
          return Element{widen(values[index]), residuals[index],
                         live[(row / rows_per_byte * stride) + column]};
        },
        [&scratch, unscale](int row, int column, Element element) {
          const int index = (row * (Columns + 1)) + column;
          const float value = element.gradient * unscale;
          // The directions take nothing from an element that is not live, so they must not send its residual.
          // Without a gradient, sending it would mostly put new noise in the place of the old.
          const bool is_live = ((element.live >> (row % rows_per_byte)) & 1) != 0;
          const float owed = is_live && value != 0 ? element.residual : 0;
          const float counted = Axis == row_axis ? value : value * scratch.inverse_scales[row_axis][row];
          scratch.squares[index] += counted * counted;
          scratch.values[index] =
              (OfResults ? element.gradient : value + owed) *
              (scratch.inverse_scales[row_axis][row] * scratch.inverse_scales[column_axis][column]);
        });
  }

  template <int Axis, class Team>
  GRADWIRE_TEAM void project(const Team& team, Scratch& scratch, const Matrix& matrix, Job job) const {
    constexpr bool rows = Axis == row_axis;
    constexpr int tile_columns = rows ? depth : tile_lines;
    const Lines& lines = matrix.axes[Axis];
    const Lines& across = matrix.axes[1 - Axis];
    const AxisProgress progress = *lines.progress;
    const int pulled = OfResults && matrix.teaches() ? lines.directions : 0;
    const int vectors = OfResults ? pulled : across.directions;
    if (OfResults && !rows && vectors == 0) return;

    const float loss_scale = step.status->loss_scale.value;
    // In the side's unit, the products stay near 1 whatever the size of the gradient.
    const float per_unit = pulled > 0 ? 1 / *matrix.unit : 1;
    const std::int64_t first_line = std::int64_t{job.block} * tile_lines;
    const int count = part_of(lines.count, first_line, tile_lines);
    const auto by_line = [&](float* tile) {
      const Strided in_memory{tile, tile_columns + 1};
      return rows ? in_memory : in_memory.transposed();
    };
    team.each(sizeof scratch.values / sizeof(float),
              [&](std::int64_t index) { scratch.values[index] = scratch.squares[index] = 0; });
    scratch.vectors.clear(team);
    scratch.products.clear(team);
    team.each(count, [&](std::int64_t line) {
      scratch.inverse_scales[Axis][line] = per_unit / scale_of(lines.scales[first_line + line]);
    });

    const std::int64_t start = std::int64_t{job.part} * part_elements;
    const std::int64_t end = start + part_of(across.count, start, part_elements);
    for (std::int64_t first = start; first < end; first += depth) {
      const int taken = part_of(end, first, depth);
      team.each(taken, [&](std::int64_t at) {
        scratch.inverse_scales[1 - Axis][at] = 1 / scale_of(across.scales[first + at]);
      });
      team.template map<depth>(
          vectors, taken,
          [&](int vector, int at) {
            const std::int64_t index = (vector * across.count) + first + at;
            if (!OfResults) return across.basis[index];
            return ((progress.found >> vector) & 1) != 0 ? across.coefficients[index] * per_unit
                                                         : probe(progress.steps, vector, first + at);
          },
          [&](int vector, int at, float value) { scratch.vectors(at, vector) = value; });

      const Tile tile = rows ? Tile{first_line, first, count, taken} : Tile{first, first_line, taken, count};
      with_gradient_type(matrix.dtype, [&](auto type) {
        load_tile<Axis, tile_columns>(team, scratch, matrix, static_cast<const decltype(type)*>(matrix.data),
                                      tile);
      });
      team.add(
          {scratch.products.view(), by_line(scratch.values), scratch.vectors.view(), count, vectors, taken});
    }

    team.each(count, [&](std::int64_t turn) {
      const auto line = static_cast<int>(turn);
      Energies& energies = lines.energies[(job.part * lines.count) + first_line + line];
      float sum = 0;
      for (int at = 0; at < depth; ++at) sum += by_line(scratch.squares)(line, at);
      energies.*measured = sum;
      if (OfResults) return;
      sum = 0;
      for (int vector = 0; vector < vectors; ++vector)
        sum += scratch.products(line, vector) * scratch.products(line, vector);
      energies.coefficients = sum;
    });
    float* first_part = OfResults ? lines.pulls : lines.coefficients;
    float* out = job.part == 0 ? first_part : lines.later_parts + ((job.part - 1) * lines.count * vectors);
    team.template map<tile_lines>(
        vectors, count, [&](int vector, int line) { return scratch.products(line, vector); },
        [&](int vector, int line, float product) {
          out[(vector * lines.count) + first_line + line] = OfResults ? product : product * loss_scale;
        });
  }
};

}  // namespace gradwire::shaping
