#pragma once

// A team does one job: it is a block of threads on a GPU, and a single thread on the CPU. The passes are
// written once, as loops that a team shares, and each sum has one order. So all devices get the same bits.
//
// A loop's turns must not depend on each other, and each loop sees all that the one before wrote. Code
// between loops runs on every member. It writes nothing, and reads nothing that the next loop writes.

#include <cmath>

#include "core/floats.hpp"

#ifdef __CUDACC__
#define GRADWIRE_TEAM __device__ __forceinline__
#define GRADWIRE_UNROLL _Pragma("unroll")
#else
#define GRADWIRE_TEAM inline
#define GRADWIRE_UNROLL
#endif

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

/// A matrix in a team's scratch memory, whose neighbours lie so far apart.
struct Strided {
  float* values;
  int down;
  int across = 1;

  GRADWIRE_HD float& operator()(int row, int column) const {
    return values[(row * down) + (column * across)];
  }
  [[nodiscard]] GRADWIRE_HD Strided transposed() const { return {values, across, down}; }
};

/// Adds to out(row, column) the products left(row, at) * right(at, column), fused and in the order of `at`. A
/// team may go on to the next multiple of 4 rows and 16 columns. The rows of `right` and `out` are
/// contiguous, and aligned to 16 bytes.
struct Product {
  static constexpr int height = 4;

  Strided out;
  Strided left;
  Strided right;
  int rows;
  int columns;
  int depth;

  /// Does `height` rows and 4 columns.
  GRADWIRE_TEAM void add_square(int top, int start) const {
    struct alignas(16) Four {
      float values[4];
    };
    const auto four = [start](Strided matrix, int row) -> Four& {
      return *reinterpret_cast<Four*>(&matrix(row, start));
    };
    Four sums[height];
    GRADWIRE_UNROLL
    for (int row = 0; row < height; ++row) sums[row] = four(out, top + row);
    for (int at = 0; at < depth; ++at) {
      const Four others = four(right, at);
      GRADWIRE_UNROLL
      for (int row = 0; row < height; ++row) {
        const float factor = left(top + row, at);
        GRADWIRE_UNROLL
        for (int column = 0; column < 4; ++column) {
          sums[row].values[column] = std::fma(factor, others.values[column], sums[row].values[column]);
        }
      }
    }
    GRADWIRE_UNROLL
    for (int row = 0; row < height; ++row) four(out, top + row) = sums[row];
  }
};

/// The team of a GPU. `Block` gives this member's lane(), a barrier(), and partial_sums() for all lanes.
template <class Block>
struct LaneTeam {
  Block block;

  template <class Body>
  GRADWIRE_TEAM void each(std::int64_t count, Body body) const {
    for (std::int64_t index = block.lane(); index < count; index += team_lanes) body(index);
    block.barrier();
  }

  /// Calls store(row, column, load(row, column)) over a rectangle of at most Columns columns.
  template <int Columns, class Load, class Store>
  GRADWIRE_TEAM void map(int rows, int columns, Load load, Store store) const {
    // A batch of loads goes before any store that might alias them, so that they are in flight together.
    constexpr int batch = 8;
    constexpr int stride = team_lanes / Columns;
    const int column = block.lane() % Columns;
    for (int first = block.lane() / Columns; first < rows && column < columns; first += batch * stride) {
      decltype(load(0, 0)) loaded[batch]{};
      GRADWIRE_UNROLL
      for (int turn = 0; turn < batch; ++turn) {
        if (first + (turn * stride) < rows) loaded[turn] = load(first + (turn * stride), column);
      }
      GRADWIRE_UNROLL
      for (int turn = 0; turn < batch; ++turn) {
        if (first + (turn * stride) < rows) store(first + (turn * stride), column, loaded[turn]);
      }
    }
    block.barrier();
  }

  template <class Term>
  [[nodiscard]] GRADWIRE_TEAM float sum(std::int64_t count, Term term) const {
    float mine = 0;
    for (std::int64_t index = block.lane(); index < count; index += team_lanes) mine += term(index);
    block.partial_sums()[block.lane()] = mine;
    block.barrier();
    const float total = sum_of_lanes(block.partial_sums());
    block.barrier();
    return total;
  }

  GRADWIRE_TEAM void add(const Product& product) const {
    const int across = (product.columns + 3) / 4;
    const int squares = across * ((product.rows + Product::height - 1) / Product::height);
    for (int square = block.lane(); square < squares; square += team_lanes) {
      product.add_square(square / across * Product::height, square % across * 4);
    }
    block.barrier();
  }
};

/// The number of items from `first` on, but at most `most`.
GRADWIRE_HD int part_of(std::int64_t count, std::int64_t first, int most) {
  return count - first < most ? static_cast<int>(count - first) : most;
}

/// The memory of a Strided.
template <int Rows, int Stride>
struct Panel {
  alignas(32) float values[Rows * Stride];

  GRADWIRE_TEAM float& operator()(int row, int column) { return values[(row * Stride) + column]; }
  [[nodiscard]] GRADWIRE_TEAM Strided view() { return {values, Stride}; }

  template <class Team>
  GRADWIRE_TEAM void clear(const Team& team) {
    team.each(Rows * Stride, [&](std::int64_t index) { values[index] = 0; });
  }
};

}  // namespace gradwire::shaping
