#pragma once

// A team does one job: it is a block of threads on a GPU, and a single thread on the CPU. The passes are
// written once, as loops that a team shares, and each sum has one order. So all devices get the same bits.
//
// A loop's turns must not depend on each other, and each loop sees all that the one before wrote. Code
// between loops runs on every member. It writes nothing, and reads nothing that the next loop writes.

#include <cmath>

#include "share/shaping/patch.hpp"

namespace gradwire::shaping {

inline constexpr int team_lanes = 128;

/// Adds up one number from each lane.
GRADWIRE_TEAM float sum_of_lanes(const float* lanes) {
  constexpr int ways = 8;
  float sums[ways]{};
  for (int first = 0; first < team_lanes; first += ways) {
    for (int way = 0; way < ways; ++way) sums[way] += lanes[first + way];
  }
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

/// Adds to sums(row, column) the products left(row, at) * right(at, column), fused and in the order of `at`.
/// `right` gives references, and its rows are contiguous. Passes call it through their team.
template <class Sums, class Left, class Right>
GRADWIRE_TEAM void add_products(Sums& sums, Left left, Right right, int depth) {
  GRADWIRE_UNROLL_BY_4
  for (int at = 0; at < depth; ++at) {
    sums.each([&](int row, int column) {
      sums(row, column) = std::fma(left(row, at), right(at, column), sums(row, column));
    });
  }
}

/// The team of a GPU. `Block` gives this member's lane(), and partial_sums() for all lanes. It can start
/// a copy, and its barrier() also waits for those copies.
template <class Block>
struct LaneTeam {
  Block block;

  template <class Body>
  GRADWIRE_TEAM void each(int count, Body body) const {
    for (int index = block.lane(); index < count; index += team_lanes) body(index);
    block.barrier();
  }

  template <int Columns, class Body>
  GRADWIRE_TEAM void each_cell(int rows, Body body) const {
    GRADWIRE_UNROLL_BY_4
    for (int row = block.lane() / Columns; row < rows; row += team_lanes / Columns)
      body(row, block.lane() % Columns);
    block.barrier();
  }

  /// Calls `body` with patches that cover so many rows and columns.
  template <int Columns, class Body>
  GRADWIRE_TEAM void each_patch(int rows, Body body) const {
    constexpr int across = Columns / 4;
    for (int down = block.lane() / across; down * patch_rows < rows; down += team_lanes / across)
      body(Patch<4>{down * patch_rows, block.lane() % across * 4});
    block.barrier();
  }

  template <class Term>
  [[nodiscard]] GRADWIRE_TEAM float sum(std::int64_t count, Term term) const {
    float mine = 0;
    GRADWIRE_UNROLL_BY_4
    for (std::int64_t index = block.lane(); index < count; index += team_lanes) mine += term(index);
    block.partial_sums()[block.lane()] = mine;
    block.barrier();
    const float total = sum_of_lanes(block.partial_sums());
    block.barrier();
    return total;
  }

  /// Copies so many rows, which the window must have, and fills missing columns with zeros. They arrive by
  /// the end of the next loop, which must leave the grid alone.
  template <class Shared>
  GRADWIRE_TEAM void fetch(Shared& grid, Window<float> window, int rows) const {
    if (window.width == Shared::columns && window.is_aligned()) {
      fetch_by<4>(grid, window, rows);
    } else {
      fetch_by<1>(grid, window, rows);
    }
  }

  /// An empty loop.
  GRADWIRE_TEAM void wait() const { block.barrier(); }

  /// Calls add_products. Only so many of the rectangle's columns need their sums.
  template <class Sums, class Left, class Right>
  GRADWIRE_TEAM void multiply_add(Sums& sums, Left left, Right right, int depth, int /*columns*/) const {
    add_products(sums, left, right, depth);
  }

 private:
  template <int Floats, class Shared>
  GRADWIRE_TEAM void fetch_by(Shared& grid, Window<float> window, int rows) const {
    constexpr int across = Shared::columns / Floats;
    constexpr int at_once = team_lanes / across;
    const int column = block.lane() % across * Floats;
    int row = block.lane() / across;
    if (column >= window.width) {
      for (; row < rows; row += at_once) grid(row, column) = 0;
      return;
    }
    const float* from = window.from(row, column).corner;
    GRADWIRE_UNROLL_BY_4
    for (; row < rows; row += at_once, from += at_once * window.stride)
      block.template start_copy<Floats>(from, &grid(row, column));
  }
};

}  // namespace gradwire::shaping
