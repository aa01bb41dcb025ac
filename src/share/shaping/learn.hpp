#pragma once

// Three passes end a finite bucket after Project: they grant the mean wishes, turn the directions toward the
// results, and note the health. All but the health follows from what every rank has decoded.

#include "share/shaping/thin.hpp"

namespace gradwire::shaping {

GRADWIRE_TEAM void follow_health(float& mean, float value) {
  constexpr float memory = 16;
  mean += (value - mean) / memory;
}

/// Notes the rows' health, grants the wishes, and joins the parts of the pulls. A job is a chunk.
struct JoinLessons {
  using Scratch = Stack;

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    if (step.failed()) return;
    const Matrix& matrix = step.matrices[job.matrix];
    const Lines& lines = matrix.axes[job.axis];
    const Chunk chunk{lines, job.block};
    if (job.axis == row_axis) chunk.each(team, [&](std::int64_t row) { note_health(matrix, row); });
    if (!matrix.teaches()) return;
    const float unit = *matrix.unit;
    const float weight = lines.progress->weight(scale_memory) / units_per_octave;
    const float squares = chunk.sum(team, [&](std::int64_t line) {
      const float change = native::clamped(lines.wishes[line] / unit * weight, max_octaves);
      const float scale = scale_of(lines.scales[line] += static_cast<LogScale>(change * octave));
      return scale * scale;
    });
    team.each(1, [&](int /*index*/) { lines.sums[job.block].scale_squares = squares; });
    if (lines.directions == 0) return;
    scratch.join(team, chunk, lines.pulls, lines.directions, 1 / unit);
    scratch.template cross<square_side>(team, chunk, 0);
  }

 private:
  GRADWIRE_TEAM static void note_health(const Matrix& matrix, std::int64_t row) {
    const Lines& rows = matrix.axes[row_axis];
    const float gradient = rows.energies[row].gradient;
    const float result = rows.of_line(row, &Energies::result);
    if (!(gradient > 0) || magnitude_bits(gradient + result) >= infinity_bits) return;
    follow_health(matrix.row_health[row].gradient, gradient);
    follow_health(matrix.row_health[row].result, result);
  }
};

/// How Turn makes the new directions. It takes the place of an axis's first square.
struct Turning {
  Grid<float, max_directions, max_directions> weights;
  float keep[max_directions];
  float pull[max_directions];

  /// A factor of 0 also hides a value that is not finite.
  GRADWIRE_TEAM static float times(float factor, float value) { return factor > 0 ? factor * value : 0; }

  /// An entry of a direction that has moved toward its pull.
  [[nodiscard]] GRADWIRE_TEAM float moved(int vector, float of_direction, float of_pull) const {
    return times(keep[vector], of_direction) + times(pull[vector], of_pull);
  }
};

/// Sums over the chunks, and finds how to make the moved directions orthonormal in their order. A job is one
/// axis of a tensor.
struct Learn {
  static constexpr float direction_memory = 2;
  /// A direction of which the earlier ones leave less than this share of energy is dropped, and sought anew.
  static constexpr float min_novelty = 1e-4F;

  struct Scratch {
    Grid<float, square_side, square_side> dots;
    Grid<float, max_directions, max_directions> gram;
    Turning turning;
    float shares[max_directions];
    float factors[max_directions];
  };

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    if (step.failed()) return;
    const Matrix& matrix = step.matrices[job.matrix];
    const Lines& lines = matrix.axes[job.axis];
    if (job.axis == row_axis) note_health(team, matrix);
    if (lines.progress == nullptr) return;
    AxisProgress progress = *lines.progress;
    team.wait();
    if (matrix.teaches()) {
      const float squares = lines.total(team, &ChunkSums::scale_squares);
      const LogScale level = log_of(std::sqrt(squares / static_cast<float>(lines.count)));
      team.each(1, [&](int /*index*/) { lines.summary->scale_level = level; });
      if (lines.directions > 0) progress.found = plan_turn(team, scratch, lines, progress);
      if (progress.lessons < max_lessons) ++progress.lessons;
      if (progress.burst_steps > 0) --progress.burst_steps;
      if (matrix.had_burst(job.axis)) progress.burst_steps = burst_memory;
    }
    ++progress.steps;
    team.each(1, [&](int /*index*/) { *lines.progress = progress; });
  }

 private:
  template <class Team>
  GRADWIRE_TEAM static void note_health(const Team& team, const Matrix& matrix) {
    const float energy = matrix.axes[row_axis].total(team, &ChunkSums::gradient);
    team.each(1, [&](int /*index*/) {
      matrix.health->last = energy;
      if (magnitude_bits(energy) >= infinity_bits) return;
      follow_health(matrix.health->recent, energy);
      follow_health(matrix.health->weight, 1);
    });
  }

  /// Leaves a Turning, and tells which directions it keeps.
  template <class Team>
  GRADWIRE_TEAM static native::Word plan_turn(const Team& team, Scratch& scratch, const Lines& lines,
                                              AxisProgress progress) {
    Turning& turning = scratch.turning;
    sum_squares<square_side>(team, lines,
                             [&](auto patch, const auto& sums) { patch.write(sums, scratch.dots); });
    team.each(max_directions, [&](int vector) {
      // A direction whose coefficients all rounded to zero has no pull, and makes room for another.
      const float energy = scratch.dots(max_directions + vector, max_directions + vector);
      const bool pulled = native::is_step_size(energy);
      const float weight = ((progress.found >> vector) & 1) != 0 ? progress.weight(direction_memory) : 1;
      turning.keep[vector] = pulled ? 1 - weight : 0;
      turning.pull[vector] = pulled ? weight / std::sqrt(energy) : 0;
    });
    team.template each_cell<max_directions>(max_directions, [&](int row, int column) {
      const auto with_column = [&](int stacked) {
        return turning.moved(column, scratch.dots(stacked, column),
                             scratch.dots(stacked, max_directions + column));
      };
      scratch.gram(row, column) = turning.moved(row, with_column(row), with_column(max_directions + row));
      turning.weights(row, column) = row == column ? 1 : 0;
    });
    const native::Word found = orthonormalise(team, scratch, lines.directions);
    team.each(sizeof(Turning) / sizeof(float),
              [&](int index) { lines.squares[index] = reinterpret_cast<const float*>(&turning)[index]; });
    return found;
  }

  /// Finds from the Gram matrix the weights with which Gram-Schmidt combines the vectors.
  template <class Team>
  GRADWIRE_TEAM static native::Word orthonormalise(const Team& team, Scratch& scratch, int count) {
    auto& gram = scratch.gram;
    auto& weights = scratch.turning.weights;
    native::Word found = 0;
    for (int vector = 0; vector < count; ++vector) {
      const float novelty = gram(vector, vector);
      if (novelty < min_novelty) continue;
      found |= 1U << vector;
      team.each(max_directions, [&](int other) {
        scratch.shares[other] = other > vector ? gram(vector, other) / novelty : 0;
        scratch.factors[other] = other > vector ? gram(vector, other) : weights(other, vector);
      });
      team.template each_cell<max_directions>(count, [&](int row, int later) {
        (row > vector ? gram : weights)(row, later) -= scratch.shares[later] * scratch.factors[row];
      });
    }
    team.template each_cell<max_directions>(count, [&](int row, int vector) {
      weights(row, vector) =
          ((found >> vector) & 1) != 0 ? weights(row, vector) / std::sqrt(gram(vector, vector)) : 0;
    });
    return found;
  }
};

/// Makes the new directions, and gives the scales a root mean square of about 1, so that scaling keeps a
/// tensor's size. A job is a chunk.
struct Turn {
  using Scratch = Combination;

  Step step;

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& scratch, Job job) const {
    const Matrix& matrix = step.matrices[job.matrix];
    if (step.failed() || !matrix.teaches()) return;
    const Lines& lines = matrix.axes[job.axis];
    const Chunk chunk{lines, job.block};
    chunk.each(team, [&](std::int64_t line) {
      const LogScale log = lines.scales[line] - lines.summary->scale_level;
      lines.scales[line] = log < min_log_scale ? min_log_scale : log;
    });
    const int count = lines.directions;
    if (count == 0) return;
    const auto& turning = *reinterpret_cast<const Turning*>(lines.squares);
    const Window<float> basis = chunk.of(lines.basis, count);
    scratch.run(
        team, lines.square(0, max_directions), count,
        [&](auto patch) {
          const auto directions = patch.load(basis);
          const auto pulls = patch.load(chunk.of(lines.pulls, count));
          return patch.make([&](int row, int column) {
            return turning.moved(patch.top + row, directions(row, column), pulls(row, column));
          });
        },
        count,
        [&](auto patch, const auto& sums) {
          patch.store(patch.make([&](int row, int column) { return native::clamped(sums(row, column), 1); }),
                      basis);
        });
  }
};

}  // namespace gradwire::shaping
