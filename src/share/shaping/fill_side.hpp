#pragma once

#include "share/shaping/thin.hpp"

namespace gradwire::shaping {

/// Completes a side after Project: joins the coefficients, and adds this rank's wishes for the scales. A job
/// is one tensor.
struct FillSide {
  using Scratch = ThinProducts;

  /// The unit over the size of a typical coefficient. Rounding must leave several bits of it.
  static constexpr float unit_size = 16;
  /// A gradient of this energy or more, or one that is not finite, goes without a side.
  static constexpr float max_energy = 0x1p120F;
  static constexpr float max_inflation = 4;

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    const Matrix matrix = step.matrices[job.matrix];
    const Lines& rows = matrix.axes[row_axis];
    const Lines& columns = matrix.axes[column_axis];
    const auto total = [&](const Lines& lines, float Energies::* kind) {
      return team.sum(lines.count, [&](std::int64_t line) { return lines.energy(line, kind); });
    };
    const float gradient = total(rows, &Energies::gradient);
    const float by_rows = total(columns, &Energies::gradient);
    const float of_rows = total(rows, &Energies::coefficients);
    const float of_columns = total(columns, &Energies::coefficients);
    const std::int64_t coefficients = (rows.count * columns.directions) + (columns.count * rows.directions);
    if (!(gradient + by_rows + of_rows + of_columns < max_energy)) {
      const std::int64_t side = 1 + rows.count + columns.count + coefficients;
      team.each(side, [&](std::int64_t index) { matrix.unit[index] = 0; });
      return;
    }

    // Scales keep a gradient's energy, unless quiet lines have just become loud. The directions of their axis
    // would spread the rounding error of those inflated lines over all others, so they rest for this step.
    const float by_both = team.sum(columns.count, [&](std::int64_t line) {
      const float scale = scale_of(columns.scales[line]);
      return columns.energy(line, &Energies::gradient) / (scale * scale);
    });
    const bool rows_woke = by_rows > max_inflation * gradient;
    const bool columns_woke = by_both > max_inflation * by_rows;
    join_or_clear(team, rows, columns.directions, columns_woke);
    join_or_clear(team, columns, rows.directions, rows_woke);
    if (rows.directions > 0 && columns.directions > 0 && !rows_woke)
      remove_overlap(team, scratch, rows, columns);

    const float projected = (columns_woke ? 0 : of_rows) + (rows_woke ? 0 : of_columns);
    const float typical = std::sqrt(std::fmax(gradient / static_cast<float>(matrix.elements),
                                              projected / static_cast<float>(coefficients + 1)));
    const float unit = gradient > 0 ? unit_size * typical * step.status->loss_scale.value : 0;
    team.each(1, [&](std::int64_t /*index*/) { *matrix.unit = unit; });
    wish(team, matrix, rows, unit);
    if (!matrix.is_blocks()) wish(team, matrix, columns, unit);
  }

 private:
  template <class Team>
  GRADWIRE_TEAM static void join_or_clear(const Team& team, const Lines& lines, int directions, bool clear) {
    if (clear) {
      team.each(lines.count * directions, [&](std::int64_t index) { lines.coefficients[index] = 0; });
    } else {
      lines.join_parts(team, lines.coefficients, lines.count * directions);
    }
  }

  /// What lies along directions of both axes is sent with the rows' coefficients alone.
  template <class Team>
  GRADWIRE_TEAM static void remove_overlap(const Team& team, Scratch& scratch, const Lines& rows,
                                           const Lines& columns) {
    scratch.cross(team, rows.count, columns.directions, Vectors{rows.coefficients, rows.count},
                  rows.directions, Vectors{rows.basis, rows.count});
    const Vectors coefficients{columns.coefficients, columns.count};
    scratch.combine(
        team, columns.count, columns.directions, Vectors{columns.basis, columns.count}, rows.directions,
        [&](int vector, std::int64_t line, float overlap) { coefficients(vector, line) -= overlap; });
  }

  /// A line wishes for the change that makes its scale a running root mean square. The wishes add up to zero
  /// over the lines that have a gradient, so the other lines keep their place among them.
  template <class Team>
  GRADWIRE_TEAM static void wish(const Team& team, const Matrix& matrix, const Lines& lines, float unit) {
    const auto energy = [&](std::int64_t line) { return lines.energy(line, &Energies::gradient); };
    const float active =
        team.sum(lines.count, [&](std::int64_t line) { return energy(line) > 0 ? 1.0F : 0.0F; });
    // Replaces each active line's wish by `next`, and gives their mean.
    const auto advance = [&](auto next) {
      const float sum = team.sum(lines.count, [&](std::int64_t line) {
        return lines.wishes[line] = energy(line) > 0 ? next(line, lines.wishes[line]) : 0.0F;
      });
      return sum / std::fmax(active, 1.0F);
    };
    const float level = advance([&](std::int64_t line, float /*wish*/) {
      const int length =
          matrix.is_blocks() ? part_of(matrix.elements, line * block_elements, block_elements) : 1;
      return ((rough_log2(energy(line)) - rough_log2(static_cast<float>(length))) / 2) -
             (static_cast<float>(lines.scales[line]) / octave);
    });
    const float weight = lines.progress->weight(scale_memory);
    const float drift = advance([&](std::int64_t /*line*/, float excess) {
      const float ratio = rough_exp2(2 * native::clamped(excess - level, max_octaves));
      return rough_log2((1 - weight) + (weight * ratio)) / 2;
    });
    advance([&](std::int64_t /*line*/, float change) {
      return (change - drift) / weight * units_per_octave * unit;
    });
  }
};

}  // namespace gradwire::shaping
