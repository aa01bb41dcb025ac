#pragma once

// The passes that take a tensor into scaled units and back. To lift coefficients is to multiply them by their
// directions. A job is a tile, whose `block` counts down and `part` across.

#include "share/shaping/tile.hpp"

namespace gradwire::shaping {

/// A tile's entries of some vectors, for its rows and for its columns.
struct TileVectors {
  Grid<float, max_directions, tile_lines> axes[2];

  /// `kind` is the basis, or something with an entry for each direction of the other axis.
  template <class Team>
  GRADWIRE_TEAM void fetch(const Team& team, const Matrix& matrix, const Tile& tile, float* Lines::* kind) {
    GRADWIRE_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      const Lines& lines = matrix.axes[axis];
      const int vectors = matrix.axes[kind == &Lines::basis ? axis : 1 - axis].directions;
      if (vectors == 0) continue;
      team.fetch(axes[axis], lines.window(lines.*kind, vectors, tile.first_line(axis), tile_lines), vectors);
    }
  }
};

template <class Team, int Width>
GRADWIRE_TEAM auto lift(const Team& team, const Matrix& matrix, const Tile& tile, Patch<Width> patch,
                        const TileVectors& basis, const TileVectors& coefficients) {
  auto sums = patch.zeros();
  const auto add = [&](const TileVectors& down, const TileVectors& across, int depth) {
    team.multiply_add(
        sums, [&](int row, int at) { return down.axes[row_axis](at, patch.top + row); },
        [&](int at, int column) -> const float& { return across.axes[column_axis](at, patch.left + column); },
        depth, tile.count(column_axis));
  };
  add(coefficients, basis, matrix.axes[column_axis].directions);
  add(basis, coefficients, matrix.axes[row_axis].directions);
  return sums;
}

/// Divides the gradient and the residual by their scales, and takes from the residual what the side carries.
/// Their sum is then the remainder.
struct Subtract {
  struct Scratch {
    TileVectors basis;
    TileVectors coefficients;
  };

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    const Matrix& matrix = step.matrices[job.matrix];
    const Tile tile(matrix, job.block, job.part);
    const float unscale = step.status->loss_scale.inverse;
    scratch.basis.fetch(team, matrix, tile, &Lines::basis);
    scratch.coefficients.fetch(team, matrix, tile, &Lines::coefficients);
    team.wait();
    team.template each_patch<tile_lines>(tile.count(row_axis), [&](auto patch) {
      const auto lifted = lift(team, matrix, tile, patch, scratch.basis, scratch.coefficients);
      const auto gradient = tile.load_data(patch);
      auto residual = patch.load(tile.residual());
      const auto inverse = tile.template lines<true>(patch);
      with_gradient_type(matrix.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kept = patch.make([&](int row, int column) {
          const float factor = inverse.factor(row, column);
          const float scaled = gradient(row, column) * factor;
          const bool finite = is_finite(gradient(row, column) * unscale, scaled);
          const T held = narrow<T>(finite ? scaled : float_of(nan_bits));
          // The residual also takes what a 16-bit type cannot hold of the scaled gradient.
          const float share = inverse.if_live(row, column, lifted(row, column));
          const float owed = (residual(row, column) * factor) + (((scaled - widen(held)) - share) * unscale);
          residual(row, column) = finite ? native::clamped(owed, native::max_step_size) : 0;
          return held;
        });
        patch.store(kept, tile.template data<T>());
      });
      patch.store(residual, tile.residual());
    });
  }

 private:
  /// Both limits are tested in one comparison, since a branch would keep the CPU's loop from being
  /// vectorised.
  GRADWIRE_TEAM static bool is_finite(float unscaled, float scaled) {
    constexpr native::Word headroom = infinity_bits - native::overflow_bits;
    const native::Word one = magnitude_bits(unscaled) + headroom;
    const native::Word other = magnitude_bits(scaled);
    return (one > other ? one : other) < infinity_bits;
  }
};

/// Adds the side's rounding errors to the residual and its mean to the result, and multiplies both by their
/// scales. After a bucket that is not finite it does nothing, since rollback replaces the residual.
struct Restore {
  /// It takes all of the 48 KB that a kernel may declare, and leaves no room for a team's sum.
  struct Scratch {
    TileVectors basis;
    TileVectors errors;
    TileVectors coefficients;
  };

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    if (step.failed()) return;
    const Matrix& matrix = step.matrices[job.matrix];
    const Tile tile(matrix, job.block, job.part);
    scratch.basis.fetch(team, matrix, tile, &Lines::basis);
    scratch.errors.fetch(team, matrix, tile, &Lines::errors);
    scratch.coefficients.fetch(team, matrix, tile, &Lines::coefficients);
    team.wait();
    team.template each_patch<tile_lines>(tile.count(row_axis), [&](auto patch) {
      const auto left = patch.load(tile.residual());
      const auto lines = tile.template lines<false>(patch);
      const auto restored = [&](const auto& remainder, const TileVectors& coefficients) {
        const auto lifted = lift(team, matrix, tile, patch, scratch.basis, coefficients);
        return patch.make([&](int row, int column) {
          return (remainder(row, column) + lines.if_live(row, column, lifted(row, column))) *
                 lines.factor(row, column);
        });
      };
      const auto owed = restored(left, scratch.errors);
      patch.store(patch.make([&](int row, int column) {
        return native::clamped(owed(row, column), native::max_step_size);
      }),
                  tile.residual());
      const auto remainder = tile.load_data(patch);
      const auto result = restored(remainder, scratch.coefficients);
      if (!matrix.is_blocks()) mark_live(matrix, tile, patch, lines.mask, remainder);
      with_gradient_type(matrix.dtype, [&](auto type) { deliver<decltype(type)>(tile, patch, result); });
    });
  }

 private:
  static constexpr int live_steps = 128;

  /// What float16 cannot hold stays in the residual.
  template <class T, int Width, class Floats>
  GRADWIRE_TEAM void deliver(const Tile& tile, Patch<Width> patch, const Floats& result) const {
    constexpr bool half = std::is_same_v<T, Float16>;
    constexpr float limit = half ? largest_float16 : 0x1.fffffep127F;
    int excesses = 0;
    const auto held = patch.make([&](int row, int column) {
      excesses += std::fabs(result(row, column)) > limit ? 1 : 0;
      return narrow<T>(native::clamped(result(row, column), limit));
    });
    patch.store(held, tile.template data<T>());
    if (!half || excesses == 0) return;
    const float unscale = step.status->loss_scale.inverse;
    patch.each([&](int row, int column) {
      const float excess = result(row, column) - native::clamped(result(row, column), limit);
      if (excess != 0) *tile.residual().from(patch.top + row, patch.left + column).corner += excess * unscale;
    });
  }

  /// Makes the elements live that have a remainder, or all if the matrix is full. Each byte of the mask is
  /// cleared once in a while, at a step of its own, so that an element whose gradient has stopped becomes
  /// exactly zero again.
  template <int Width, class Floats>
  GRADWIRE_TEAM static void mark_live(const Matrix& matrix, const Tile& tile, Patch<Width> patch,
                                      Grid<int, 1, Width> bits, const Floats& remainder) {
    const native::Word phase =
        matrix.axes[row_axis].progress->steps +
        static_cast<native::Word>(((tile.first_line(row_axis) + patch.top) / rows_per_byte) +
                                  tile.first_line(column_axis) + patch.left);
    const int all = matrix.is_full() ? (1 << rows_per_byte) - 1 : 0;
    bits.each([&](int /*row*/, int column) {
      bits(0, column) = all | ((phase + column) % live_steps == 0 ? 0 : bits(0, column));
    });
    patch.each([&](int row, int column) { bits(0, column) |= remainder(row, column) != 0 ? 1 << row : 0; });
    Grid<std::uint8_t, 1, Width> bytes;
    bytes.each(
        [&](int /*row*/, int column) { bytes(0, column) = static_cast<std::uint8_t>(bits(0, column)); });
    tile.mask(patch).store(bytes);
  }
};

}  // namespace gradwire::shaping
