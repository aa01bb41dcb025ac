#pragma once

// Three passes complete a side after Project: one sums over each chunk, one over all chunks, and one writes.

#include "share/shaping/thin.hpp"

namespace gradwire::shaping {

/// A line wishes for the change that makes its scale a running root mean square. The wishes add up to zero
/// over the lines that have a gradient, so the other lines keep their place among them, until a burst raises
/// them.
struct Wishes {
  const Matrix& matrix;
  const Lines& lines;
  float least_size = -INFINITY;  ///< A smaller line wishes as if it had this size.

  [[nodiscard]] GRADWIRE_TEAM float energy(std::int64_t line) const { return lines.energies[line].gradient; }

  [[nodiscard]] GRADWIRE_TEAM float scale_square(std::int64_t line) const {
    const float scale = scale_of(lines.scales[line]);
    return scale * scale;
  }

  [[nodiscard]] GRADWIRE_TEAM float scaled_energy(std::int64_t line) const {
    return energy(line) / scale_square(line);
  }

  /// The base-2 logarithm of a line's root mean square, up to a common offset.
  [[nodiscard]] GRADWIRE_TEAM float size(std::int64_t line) const {
    const int length =
        matrix.is_blocks() ? part_of(matrix.elements, line * block_elements, block_elements) : 1;
    return (rough_log2(energy(line)) - rough_log2(static_cast<float>(length))) / 2;
  }

  /// By how many octaves a line's gradient is larger than its scale, up to a common offset.
  [[nodiscard]] GRADWIRE_TEAM float excess(std::int64_t line) const {
    return std::fmax(size(line), least_size) - (static_cast<float>(lines.scales[line]) / octave);
  }

  [[nodiscard]] GRADWIRE_TEAM float change(std::int64_t line, float mean_excess, float weight) const {
    const float ratio = rough_exp2(2 * native::clamped(excess(line) - mean_excess, max_octaves));
    return rough_log2((1 - weight) + (weight * ratio)) / 2;
  }

  [[nodiscard]] GRADWIRE_TEAM float if_active(std::int64_t line, float value) const {
    return energy(line) > 0 ? value : 0;
  }

  /// It is 1 for a loud line, less for a quiet one, and 0 for a line without a gradient.
  [[nodiscard]] GRADWIRE_TEAM float loudness(std::int64_t line) const {
    return if_active(line, std::fmin(scale_square(line) / (loud_scale * loud_scale), 1.0F));
  }
};

/// Joins the parts of a chunk's energies and coefficients, and sums over its lines. A job is a chunk.
struct JoinSide {
  using Scratch = Stack;

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    const Matrix& matrix = step.matrices[job.matrix];
    const Lines& lines = matrix.axes[job.axis];
    const Chunk chunk{lines, job.block};
    ChunkSums sums{};
    sums.gradient = chunk.sum(team, [&](std::int64_t line) {
      return lines.energies[line].gradient = lines.of_line(line, &Energies::gradient);
    });
    if (lines.scales != nullptr) {
      const Wishes wishes{matrix, lines};
      sums.active = chunk.sum(team, [&](std::int64_t line) { return wishes.if_active(line, 1); });
      sums.excess =
          chunk.sum(team, [&](std::int64_t line) { return wishes.if_active(line, wishes.excess(line)); });
      sums.loudness = chunk.sum(team, [&](std::int64_t line) { return wishes.loudness(line); });
      sums.loud_excess =
          chunk.sum(team, [&](std::int64_t line) { return wishes.loudness(line) * wishes.excess(line); });
      sums.scaled_gradient = chunk.sum(team, [&](std::int64_t line) { return wishes.scaled_energy(line); });
      sums.weighted_size =
          chunk.sum(team, [&](std::int64_t line) { return wishes.scaled_energy(line) * wishes.size(line); });
      sums.weighted_excess = chunk.sum(
          team, [&](std::int64_t line) { return wishes.scaled_energy(line) * wishes.excess(line); });
    }
    if (job.axis == column_axis) {
      sums.gaps = chunk.sum(team, [&](std::int64_t line) {
        return lines.of_line<std::int64_t>(line, &Energies::nonzeros) < matrix.axes[row_axis].count ? 1.0F
                                                                                                    : 0.0F;
      });
    }
    if (const int vectors = matrix.axes[1 - job.axis].directions; vectors > 0) {
      const native::LossScale loss_scale = step.status->loss_scale;
      scratch.join(team, chunk, lines.coefficients, vectors, loss_scale.value);
      sums.coefficients = team.sum(chunk.count(), [&](std::int64_t line) {
        float energy = 0;
        for (int vector = max_directions; vector < square_side; ++vector) {
          const float coefficient = scratch.entries(static_cast<int>(line), vector) * loss_scale.inverse;
          energy += coefficient * coefficient;
        }
        return energy;
      });
      if (job.axis == row_axis && lines.directions > 0)
        scratch.template cross<max_directions>(team, chunk, max_directions);
    }
    team.each(1, [&](int /*index*/) { lines.sums[job.block] = sums; });
  }
};

/// Chooses a side's unit, and which of its coefficients are sent. A job is a tensor.
struct PlanSide {
  struct Scratch {};

  /// The unit over the size of a typical coefficient. Rounding must leave several bits of it.
  static constexpr float unit_size = 16;
  /// A gradient of this energy or more, or one that is not finite, goes without a side.
  static constexpr float max_energy = 0x1p120F;
  static constexpr float max_inflation = 4;
  /// A burst exceeds a quiet line's scale by over so many octaves, and raises all scales to that distance.
  static constexpr float burst_octaves = 9;

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& /*scratch*/, Job job) const {
    const Matrix& matrix = step.matrices[job.matrix];
    const Lines& rows = matrix.axes[row_axis];
    const Lines& columns = matrix.axes[column_axis];
    const float gradient = rows.total(team, &ChunkSums::gradient);
    const float by_rows = columns.total(team, &ChunkSums::gradient);
    const float by_both = columns.total(team, &ChunkSums::scaled_gradient);
    const float of_rows = rows.total(team, &ChunkSums::coefficients);
    const float of_columns = columns.total(team, &ChunkSums::coefficients);
    const bool is_full = !matrix.is_blocks() && columns.total(team, &ChunkSums::gaps) == 0;
    const bool usable = gradient + by_rows + of_rows + of_columns < max_energy;

    // Scales keep a gradient's energy, unless quiet lines have just become loud. The directions of their axis
    // would spread the rounding error of those inflated lines over all others, so they rest for this step.
    const bool rows_rest = !usable || by_both > max_inflation * by_rows;
    const bool columns_rest = !usable || by_rows > max_inflation * gradient;
    const float projected = (rows_rest ? 0 : of_rows) + (columns_rest ? 0 : of_columns);
    const std::int64_t coefficients = (rows.count * columns.directions) + (columns.count * rows.directions);
    const float typical = std::sqrt(std::fmax(gradient / static_cast<float>(matrix.elements),
                                              projected / static_cast<float>(coefficients + 1)));
    const float unit = usable && gradient > 0 ? unit_size * typical * step.status->loss_scale.value : 0;
    team.each(static_cast<int>(rows.wishes - matrix.unit), [&](int index) {
      matrix.unit[index] = index == 0 || (index == full_flag && is_full) ? unit : 0;
    });
    summarise(team, matrix, row_axis, rows_rest);
    if (!matrix.is_blocks()) summarise(team, matrix, column_axis, columns_rest);
    if (rows.directions == 0 || columns.directions == 0) return;
    sum_squares<max_directions>(
        team, rows, [&](auto patch, const auto& sums) { patch.store(sums, rows.square(0, max_directions)); });
  }

 private:
  template <class Team>
  GRADWIRE_TEAM static void summarise(const Team& team, const Matrix& matrix, int axis, bool rests) {
    const Lines& lines = matrix.axes[axis];
    const auto mean = [&](float ChunkSums::* kind, float weights) {
      return weights > 0 ? lines.total(team, kind) / weights : 0;
    };
    const float active = std::fmax(lines.total(team, &ChunkSums::active), 1.0F);
    const float scaled = lines.total(team, &ChunkSums::scaled_gradient);
    const float usual_excess = mean(&ChunkSums::excess, active);
    const float high_excess =
        std::fmax(usual_excess, mean(&ChunkSums::loud_excess, lines.total(team, &ChunkSums::loudness)));

    // After a burst of quiet lines any other may be next. Its scaled values would then take up all of the
    // codec's levels, and force a coarse step size on the whole tensor.
    const float size = mean(&ChunkSums::weighted_size, scaled);
    const float excess = mean(&ChunkSums::weighted_excess, scaled);
    const bool bursts = lines.progress->has_scales() && scaled > 0 && scaled < max_energy &&
                        excess > high_excess + burst_octaves && size - excess < rough_log2(loud_scale);
    const Wishes wishes{matrix, lines, bursts ? size - burst_octaves : -INFINITY};
    // Lines whose scales a burst has raised lie far under them. If they set the offset, the loud lines would
    // seem to have grown, and one step or one rank without a burst would undo the rise.
    const float mean_excess = bursts || lines.progress->burst_steps > 0 ? high_excess : usual_excess;
    const float weight = lines.progress->weight(scale_memory);
    const float changes = team.sum(lines.count, [&](std::int64_t line) {
      return wishes.if_active(line, wishes.change(line, mean_excess, weight));
    });
    team.each(1, [&](int /*index*/) {
      *lines.summary = {.mean_excess = mean_excess,
                        .mean_change = changes / active,
                        .least_size = wishes.least_size,
                        .rests = rests};
      matrix.unit[burst_flags + axis] = bursts ? *matrix.unit : 0;
    });
  }
};

/// Writes the wishes, and takes out the coefficients that are not sent. A job is a chunk.
struct WriteSide {
  using Scratch = Combination;

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    const Matrix& matrix = step.matrices[job.matrix];
    const Lines& lines = matrix.axes[job.axis];
    if (lines.scales == nullptr) return;
    const Chunk chunk{lines, job.block};
    const AxisSummary summary = *lines.summary;
    const Wishes wishes{matrix, lines, summary.least_size};
    const float weight = lines.progress->weight(scale_memory);
    const float unit = *matrix.unit;
    chunk.each(team, [&](std::int64_t line) {
      const float change = wishes.change(line, summary.mean_excess, weight) - summary.mean_change;
      const bool is_raised = wishes.size(line) < summary.least_size && change > 0;
      const bool has_wish = unit > 0 && (wishes.energy(line) > 0 || is_raised);
      lines.wishes[line] = has_wish ? change / weight * units_per_octave * unit : 0;
    });

    const Lines& across = matrix.axes[1 - job.axis];
    if (across.directions == 0) return;
    const Window<float> coefficients = chunk.of(lines.coefficients, across.directions);
    if (summary.rests) {
      team.template each_patch<chunk_lines>(across.directions,
                                            [&](auto patch) { patch.store(patch.zeros(), coefficients); });
    } else if (job.axis == column_axis && lines.directions > 0 && !across.summary->rests) {
      // What lies along directions of both axes is sent with the rows' coefficients alone.
      scratch.run(
          team, across.square(0, max_directions), lines.directions,
          [&](auto patch) { return patch.load(chunk.of(lines.basis, lines.directions)); }, across.directions,
          [&](auto patch, const auto& overlap) {
            auto values = patch.load(coefficients);
            patch.each([&](int row, int column) { values(row, column) -= overlap(row, column); });
            patch.store(values, coefficients);
          });
    }
  }
};

}  // namespace gradwire::shaping
