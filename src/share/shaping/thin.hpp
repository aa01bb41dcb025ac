#pragma once

#include "share/shaping/project.hpp"

namespace gradwire::shaping {

/// Products of up to max_directions long vectors, by one team. A function of (vector, line) gives entries.
struct ThinProducts {
  Panel<tile_lines, max_directions + 1> left;
  Panel<tile_lines, direction_stride> right;
  Panel<max_directions, direction_stride> square;

  /// Sets square(i, j) to the dot product of vector i of `one` and vector j of `other`.
  template <class Team, class One, class Other>
  GRADWIRE_TEAM void cross(const Team& team, std::int64_t lines, int ones, One one, int others, Other other) {
    left.clear(team);
    right.clear(team);
    square.clear(team);
    for (std::int64_t first = 0; first < lines; first += tile_lines) {
      const int count = part_of(lines, first, tile_lines);
      load(team, left, first, count, ones, one);
      load(team, right, first, count, others, other);
      team.add({square.view(), left.view().transposed(), right.view(), ones, others, count});
    }
  }

  /// Calls store(j, line, value) with the sum over i of square(i, j) times vector i of `from`. It may
  /// overwrite what `from` reads. Call cross first.
  template <class Team, class From, class Store>
  GRADWIRE_TEAM void combine(const Team& team, std::int64_t lines, int inputs, From from, int outputs,
                             Store store) {
    for (std::int64_t first = 0; first < lines; first += tile_lines) {
      const int count = part_of(lines, first, tile_lines);
      load(team, left, first, count, inputs, from);
      right.clear(team);
      team.add({right.view(), left.view(), square.view(), count, outputs, inputs});
      team.template map<tile_lines>(
          outputs, count, [&](int vector, int line) { return right(line, vector); },
          [&](int vector, int line, float value) { store(vector, first + line, value); });
    }
  }

 private:
  template <class Team, class To, class From>
  GRADWIRE_TEAM static void load(const Team& team, To& panel, std::int64_t first, int count, int vectors,
                                 From from) {
    team.template map<tile_lines>(
        vectors, count, [&](int vector, int line) { return from(vector, first + line); },
        [&](int vector, int line, float value) { panel(line, vector) = value; });
  }
};

/// The entries of vectors that lie one after the other.
struct Vectors {
  float* values;
  std::int64_t lines;

  GRADWIRE_TEAM float& operator()(int vector, std::int64_t line) const {
    return values[(vector * lines) + line];
  }
};

}  // namespace gradwire::shaping
