#pragma once

#include "share/shaping/thin.hpp"

namespace gradwire::shaping {

/// Ends a finite bucket: grants the mean wishes, turns the directions toward the results, and notes the
/// health. All but the health follows from what every rank has decoded. A job is one axis of a tensor.
struct Learn {
  static constexpr float direction_memory = 2;
  static constexpr float health_memory = 16;
  static constexpr native::Word max_lessons = 1 << 16;
  /// A direction of which the earlier ones leave less than this share of energy is dropped, and sought anew.
  static constexpr float min_novelty = 1e-4F;

  struct Scratch {
    ThinProducts thin;
    Panel<max_directions, max_directions + 1> gram;
    float keep[max_directions];
    float pull[max_directions];
  };

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    if (step.failed()) return;
    const Matrix matrix = step.matrices[job.matrix];
    const Lines lines = step.matrices[job.matrix].axes[job.axis];
    if (job.axis == row_axis) note_health(team, matrix);
    if (lines.progress == nullptr) return;
    AxisProgress progress = *lines.progress;
    team.each(0, [](std::int64_t /*index*/) {});  // All members have now read it.
    if (matrix.teaches()) {
      grant_wishes(team, lines, progress.weight(scale_memory) / units_per_octave, *matrix.unit);
      if (lines.directions > 0) progress.found = turn(team, scratch, lines, progress);
      progress.lessons += progress.lessons < max_lessons ? 1 : 0;
    }
    ++progress.steps;
    team.each(1, [&](std::int64_t /*index*/) { *lines.progress = progress; });
  }

 private:
  template <class Team>
  GRADWIRE_TEAM static void note_health(const Team& team, const Matrix& matrix) {
    const Lines& rows = matrix.axes[row_axis];
    const auto follow = [](float& mean, float value) { mean += (value - mean) / health_memory; };
    const float energy = team.sum(rows.count, [&](std::int64_t row) {
      const float gradient = rows.energy(row, &Energies::gradient);
      const float result = rows.energy(row, &Energies::result);
      if (gradient > 0 && magnitude_bits(gradient + result) < infinity_bits) {
        follow(matrix.row_health[row].gradient, gradient);
        follow(matrix.row_health[row].result, result);
      }
      return gradient;
    });
    team.each(1, [&](std::int64_t /*index*/) {
      matrix.health->last = energy;
      if (magnitude_bits(energy) >= infinity_bits) return;
      follow(matrix.health->recent, energy);
      follow(matrix.health->weight, 1);
    });
  }

  /// Afterwards the scales' root mean square is about 1, so scaling keeps a tensor's size.
  template <class Team>
  GRADWIRE_TEAM static void grant_wishes(const Team& team, const Lines& lines, float weight, float unit) {
    const float squares = team.sum(lines.count, [&](std::int64_t line) {
      const float change = native::clamped(lines.wishes[line] / unit * weight, max_octaves);
      const float scale = scale_of(lines.scales[line] += static_cast<LogScale>(change * octave));
      return scale * scale;
    });
    const LogScale level = log_of(std::sqrt(squares / static_cast<float>(lines.count)));
    team.each(lines.count, [&](std::int64_t line) {
      const LogScale log = lines.scales[line] - level;
      lines.scales[line] = log < min_log_scale ? min_log_scale : log;
    });
  }

  /// Moves each direction toward its pull, makes them orthonormal in their order, and tells which are left.
  template <class Team>
  GRADWIRE_TEAM static native::Word turn(const Team& team, Scratch& scratch, const Lines& lines,
                                         AxisProgress progress) {
    const int count = lines.directions;
    const Vectors basis{lines.basis, lines.count};
    const Vectors pulls{lines.pulls, lines.count};
    lines.join_parts(team, lines.pulls, count * lines.count);
    for (int vector = 0; vector < count; ++vector) {
      const float energy =
          team.sum(lines.count, [&](std::int64_t line) { return pulls(vector, line) * pulls(vector, line); });
      // A direction whose coefficients all rounded to zero has no pull, and makes room for another.
      const bool pulled = native::is_step_size(energy);
      const float weight = ((progress.found >> vector) & 1) != 0 ? progress.weight(direction_memory) : 1;
      team.each(1, [&](std::int64_t /*index*/) {
        scratch.keep[vector] = pulled ? 1 - weight : 0;
        scratch.pull[vector] = pulled ? weight / std::sqrt(energy) : 0;
      });
    }
    const auto moved = [&](int vector, std::int64_t line) {
      const float pull = pulls(vector, line);
      return (scratch.keep[vector] * basis(vector, line)) +
             (scratch.pull[vector] * (scratch.pull[vector] > 0 ? pull : 0));
    };
    scratch.thin.cross(team, lines.count, count, moved, count, moved);
    const native::Word found = invert_cholesky(team, scratch, count);
    scratch.thin.combine(
        team, lines.count, count, moved, count,
        [&](int vector, std::int64_t line, float entry) { basis(vector, line) = native::clamped(entry, 1); });
    return found;
  }

  /// Replaces the Gram matrix in thin.square by the weights with which Gram-Schmidt combines the vectors.
  template <class Team>
  GRADWIRE_TEAM static native::Word invert_cholesky(const Team& team, Scratch& scratch, int count) {
    auto& gram = scratch.gram;
    auto& weights = scratch.thin.square;
    const auto each_pair = [&](int first, auto body) {
      team.template map<max_directions>(
          count, count - first, [](int /*row*/, int /*column*/) { return 0; },
          [&](int row, int column, int /*none*/) { body(row, first + column); });
    };
    each_pair(0, [&](int row, int column) {
      gram(row, column) = weights(row, column);
      weights(row, column) = row == column ? 1 : 0;
    });
    native::Word found = 0;
    for (int vector = 0; vector < count; ++vector) {
      const float novelty = gram(vector, vector);
      if (novelty < min_novelty) continue;
      found |= 1U << vector;
      // Row and column `vector` of the Gram matrix stay as they are, and hold all that is read.
      each_pair(vector + 1, [&](int row, int later) {
        const float share = gram(vector, later) / novelty;
        if (row > vector) {
          gram(row, later) -= share * gram(vector, row);
        } else {
          weights(row, later) -= share * weights(row, vector);
        }
      });
    }
    each_pair(0, [&](int row, int vector) {
      weights(row, vector) =
          ((found >> vector) & 1) != 0 ? weights(row, vector) / std::sqrt(gram(vector, vector)) : 0;
    });
    return found;
  }
};

}  // namespace gradwire::shaping
