#pragma once

#include "share/shaping/tile.hpp"

namespace gradwire::shaping {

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
  static constexpr auto measured = OfResults ? &Energies::result : &Energies::gradient;

  struct Scratch {
    Grid<float, tile_lines, tile_lines, 4> values;  ///< Each line is a column here.
    Grid<float, max_directions, tile_lines> vectors;
    /// The two halves of each tile add to products of their own, so that all lanes have work.
    Grid<float, 2 * max_directions, tile_lines> products;
    Grid<float, tile_lines / 4, tile_lines> squares;  ///< Each line has several sums.
  };

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    if (OfResults && step.failed()) return;
    const Matrix& matrix = step.matrices[job.matrix];
    if (matrix.is_blocks()) {
      measure_block(team, scratch, matrix, job.block);
    } else if (job.axis == row_axis) {
      project<row_axis>(team, scratch, matrix, job);
    } else {
      project<column_axis>(team, scratch, matrix, job);
    }
  }

 private:
  static constexpr int patches_down = tile_lines / patch_rows;
  /// The columns need only half of `squares`, and count the gradient's nonzeros in the other half.
  template <int Axis>
  static constexpr bool counts = !OfResults && Axis == column_axis;

  template <class Team>
  GRADWIRE_TEAM void measure_block(const Team& team, Scratch& scratch, const Matrix& matrix,
                                   int block) const {
    const Tile tile(matrix, block, 0);
    const float unscale = step.status->loss_scale.inverse;
    team.each(patches_down * tile_lines, [&](int index) { scratch.squares.values[index] = 0; });
    team.template each_patch<tile_lines>(tile_lines, [&](auto patch) {
      const auto data = tile.load_data(patch);
      add_squares<column_axis>(scratch, patch,
                               [&](int row, int column) { return data(row, column) * unscale; });
    });
    const float energy = team.sum(patches_down * tile_lines,
                                  [&](std::int64_t index) { return scratch.squares.values[index]; });
    team.each(1, [&](int /*index*/) { matrix.axes[row_axis].energies[block].*measured = energy; });
  }

  /// A row has a sum for each 4 columns of a tile, and a column for each 8 rows, however wide a patch is.
  template <int Axis, int Width, class Value>
  GRADWIRE_TEAM static void add_squares(Scratch& scratch, Patch<Width> patch, Value value) {
    const auto square = [&](int row, int column) { return value(row, column) * value(row, column); };
    if constexpr (Axis == row_axis) {
      Grid<float, patch_rows, Width / 4>::each([&](int row, int group) {
        const int first = 4 * group;
        scratch.squares.values[((patch.top + row) * (tile_lines / 4)) + (patch.left / 4) + group] +=
            (square(row, first) + square(row, first + 1)) + (square(row, first + 2) + square(row, first + 3));
      });
    } else {
      Grid<float, 1, Width> sums{};
      patch.each([&](int row, int column) { sums(0, column) += square(row, column); });
      sums.each([&](int /*row*/, int column) {
        scratch.squares(patch.top / patch_rows, patch.left + column) += sums(0, column);
      });
    }
  }

  template <int Axis>
  GRADWIRE_TEAM static float energy_of(const Scratch& scratch, int line) {
    constexpr int sums = Axis == row_axis ? tile_lines / 4 : patches_down;
    float energy = 0;
    for (int at = 0; at < sums; ++at)
      energy += Axis == row_axis ? scratch.squares.values[(line * sums) + at] : scratch.squares(at, line);
    return energy;
  }

  /// Puts the patch's scaled elements into `values`, and adds their squares.
  template <int Axis, int Width>
  GRADWIRE_TEAM static void take_patch(Scratch& scratch, const Tile& tile, Patch<Width> patch, float unscale,
                                       float per_unit) {
    auto values = tile.load_data(patch);
    const auto residual = OfResults ? patch.zeros() : patch.load(tile.residual());
    const auto inverse = tile.template lines<true>(patch);
    add_squares<Axis>(scratch, patch, [&](int row, int column) {
      const float value = values(row, column) * unscale;
      return Axis == row_axis ? value : value * inverse.rows(0, row);
    });
    if constexpr (counts<Axis>) {
      Grid<float, 1, Width> nonzeros{};
      patch.each([&](int row, int column) { nonzeros(0, column) += values(row, column) != 0 ? 1 : 0; });
      nonzeros.each([&](int /*row*/, int column) {
        scratch.squares(patches_down + (patch.top / patch_rows), patch.left + column) += nonzeros(0, column);
      });
    }
    patch.each([&](int row, int column) {
      const float value = values(row, column) * (OfResults ? per_unit : unscale);
      // The directions take nothing from an element that is not live, so they must not send its residual.
      // Without a gradient, sending it would mostly put new noise in the place of the old.
      const float owed = value != 0 ? residual(row, column) : 0;
      values(row, column) =
          (OfResults ? value : value + inverse.if_live(row, column, owed)) * inverse.factor(row, column);
    });
    Axis == row_axis ? patch.write_transposed(values, scratch.values) : patch.write(values, scratch.values);
  }

  template <class Team>
  GRADWIRE_TEAM static void multiply(const Team& team, Scratch& scratch, int vectors, int lines, int taken) {
    constexpr int depth = tile_lines / 2;
    team.template each_patch<tile_lines>(2 * max_directions, [&](auto patch) {
      const int vector = patch.top & (max_directions - 1);
      const int first = patch.top < max_directions ? 0 : depth;
      if (vector >= vectors || first >= taken) return;
      auto sums = patch.read(scratch.products);
      team.multiply_add(
          sums, [&](int row, int at) { return scratch.vectors(vector + row, first + at); },
          [&](int at, int column) -> const float& { return scratch.values(first + at, patch.left + column); },
          depth, lines);
      patch.write(sums, scratch.products);
    });
  }

  template <int Axis, class Team>
  GRADWIRE_TEAM void project(const Team& team, Scratch& scratch, const Matrix& matrix, Job job) const {
    const Lines& lines = matrix.axes[Axis];
    const Lines& across = matrix.axes[1 - Axis];
    const AxisProgress progress = *lines.progress;
    const int pulled = OfResults && matrix.teaches() ? lines.directions : 0;
    const int vectors = OfResults ? pulled : across.directions;
    if (OfResults && Axis == column_axis && vectors == 0) return;

    const float unscale = step.status->loss_scale.inverse;
    // In the side's unit the results are near 1 whatever the size of the gradient, so no product overflows.
    const float unit = pulled > 0 ? *matrix.unit : 1;
    const float per_unit = 1 / unit;
    const bool probes = pulled > 0 && progress.found != (std::uint64_t{1} << pulled) - 1;
    const std::int64_t start = std::int64_t{job.part} * lines.part_elements;
    const std::int64_t end = start + part_of(across.count, start, lines.part_elements);
    team.template each_patch<tile_lines>(tile_lines, [&](auto patch) {
      patch.write(patch.zeros(), scratch.products);
      if (patch.top < tile_lines / 4) patch.write(patch.zeros(), scratch.squares);
      if (patch.top < max_directions) patch.write(patch.zeros(), scratch.vectors);
    });

    for (std::int64_t first = start; first < end; first += tile_lines) {
      team.fetch(scratch.vectors,
                 across.window(OfResults ? across.coefficients : across.basis, vectors, first, tile_lines),
                 vectors);
      const std::int64_t along = first / tile_lines;
      const Tile tile(matrix, Axis == row_axis ? job.block : along, Axis == row_axis ? along : job.block);
      team.template each_patch<tile_lines>(tile_lines, [&](auto patch) {
        if (patch.top < tile.count(row_axis)) {
          take_patch<Axis>(scratch, tile, patch, unscale, per_unit);
        } else {
          Axis == row_axis ? patch.write_transposed(patch.zeros(), scratch.values)
                           : patch.write(patch.zeros(), scratch.values);
        }
      });
      if (probes) {
        team.template each_cell<tile_lines>(vectors, [&](int vector, int at) {
          if (((progress.found >> vector) & 1) == 0)
            scratch.vectors(vector, at) = unit * probe(progress.steps, vector, first + at);
        });
      }
      multiply(team, scratch, vectors, tile.count(Axis), tile.count(1 - Axis));
    }

    const std::int64_t first_line = std::int64_t{job.block} * tile_lines;
    team.each(part_of(lines.count, first_line, tile_lines), [&](int line) {
      Energies& energies = lines.energies[(job.part * lines.count) + first_line + line];
      energies.*measured = energy_of<Axis>(scratch, line);
      if constexpr (counts<Axis>) {
        float nonzeros = 0;
        for (int at = 0; at < patches_down; ++at) nonzeros += scratch.squares(patches_down + at, line);
        energies.nonzeros = nonzeros;
      }
    });
    float* first_part = OfResults ? lines.pulls : lines.coefficients;
    float* out = job.part == 0 ? first_part : lines.later_parts + ((job.part - 1) * lines.count * vectors);
    team.template each_patch<tile_lines>(vectors, [&](auto patch) {
      const auto both = patch.make([&](int row, int column) {
        return scratch.products(patch.top + row, patch.left + column) +
               scratch.products(max_directions + patch.top + row, patch.left + column);
      });
      patch.store(both, lines.window(out, vectors, first_line, tile_lines));
    });
  }
};

}  // namespace gradwire::shaping
