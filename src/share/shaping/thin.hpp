#pragma once

// Products of up to max_directions long vectors. A team takes one chunk of their lines.

#include "share/shaping/matrix.hpp"

namespace gradwire::shaping {

/// The lines of one job.
struct Chunk {
  const Lines& lines;
  int index;

  [[nodiscard]] GRADWIRE_TEAM std::int64_t first() const { return std::int64_t{index} * chunk_lines; }
  [[nodiscard]] GRADWIRE_TEAM int count() const { return part_of(lines.count, first(), chunk_lines); }
  [[nodiscard]] GRADWIRE_TEAM Window<float> of(float* values, int vectors) const {
    return lines.window(values, vectors, first(), chunk_lines);
  }

  template <class Team, class Body>
  GRADWIRE_TEAM void each(const Team& team, Body body) const {
    team.each(count(), [&](int line) { body(first() + line); });
  }

  template <class Team, class Term>
  [[nodiscard]] GRADWIRE_TEAM float sum(const Team& team, Term term) const {
    return team.sum(count(), [&](std::int64_t line) { return term(first() + line); });
  }
};

/// A chunk's directions, and beside them its coefficients or pulls. Missing vectors are zero.
struct Stack {
  Grid<float, chunk_lines, square_side, 4> entries;

  /// Adds the later parts of `values` to the first, and multiplies the sums by `factor`.
  template <class Team>
  GRADWIRE_TEAM void join(const Team& team, Chunk chunk, float* values, int vectors, float factor) {
    const Lines& lines = chunk.lines;
    team.template each_patch<chunk_lines>(max_directions, [&](auto patch) {
      patch.write_transposed(patch.load(chunk.of(lines.basis, lines.directions)), entries);
      auto sums = patch.load(chunk.of(values, vectors));
      for (int part = 1; part < lines.parts && patch.top < vectors; ++part) {
        const auto more =
            patch.load(chunk.of(lines.later_parts + ((part - 1) * lines.count * vectors), vectors));
        patch.each([&](int row, int column) { sums(row, column) += more(row, column); });
      }
      patch.each([&](int row, int column) { sums(row, column) *= factor; });
      patch.store(sums, chunk.of(values, vectors));
      patch.top += max_directions;
      patch.write_transposed(sums, entries);
    });
  }

  /// Sets the chunk's square(i, j) to the dot product of vectors `first + i` and j.
  template <int Side, class Team>
  GRADWIRE_TEAM void cross(const Team& team, Chunk chunk, int first) const {
    team.template each_patch<Side>(Side, [&](auto patch) {
      auto sums = patch.zeros();
      team.multiply_add(
          sums, [&](int row, int line) { return entries(line, first + patch.top + row); },
          [&](int line, int column) -> const float& { return entries(line, patch.left + column); },
          chunk.count(), Side);
      patch.store(sums, chunk.lines.square(chunk.index, Side));
    });
  }
};

/// Calls keep(patch, sums) with the sum of all chunks' squares.
template <int Side, class Team, class Keep>
GRADWIRE_TEAM void sum_squares(const Team& team, const Lines& lines, Keep keep) {
  team.template each_patch<Side>(Side, [&](auto patch) {
    auto sums = patch.zeros();
    const std::int64_t chunks = lines.chunks();
    // Two loads are in flight at a time.
    for (std::int64_t chunk = 0; chunk < chunks; chunk += 2) {
      const auto one = patch.load(lines.square(chunk, Side));
      const auto next = chunk + 1 < chunks ? patch.load(lines.square(chunk + 1, Side)) : patch.zeros();
      patch.each([&](int row, int column) { sums(row, column) += one(row, column) + next(row, column); });
    }
    keep(patch, sums);
  });
}

/// Makes linear combinations of a chunk's vectors.
struct Combination {
  Grid<float, max_directions, max_directions> weights;
  Grid<float, max_directions, chunk_lines> entries;

  /// Calls store(patch, sums), where vector j of the sums adds up square(i, j) times vector i of load(patch).
  /// It may overwrite what `load` reads.
  template <class Team, class Load, class Store>
  GRADWIRE_TEAM void run(const Team& team, Window<float> square, int inputs, Load load, int outputs,
                         Store store) {
    team.fetch(weights, square, inputs);
    team.template each_patch<chunk_lines>(inputs, [&](auto patch) { patch.write(load(patch), entries); });
    team.template each_patch<chunk_lines>(outputs, [&](auto patch) {
      auto sums = patch.zeros();
      team.multiply_add(
          sums, [&](int row, int input) { return weights(input, patch.top + row); },
          [&](int input, int column) -> const float& { return entries(input, patch.left + column); }, inputs,
          chunk_lines);
      store(patch, sums);
    });
  }
};

}  // namespace gradwire::shaping
