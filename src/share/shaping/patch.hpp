#pragma once

// A patch is the part of a rectangle that one member of a team works on at a time. It has 8 rows. On a GPU it
// has 4 columns and lives in registers, and on the CPU it is as wide as the rectangle and is vectorised.

#include <algorithm>
#include <type_traits>

#include "core/four.hpp"

#ifdef __CUDACC__
#define GRADWIRE_TEAM __device__ __forceinline__
#define GRADWIRE_UNROLL _Pragma("unroll")
#define GRADWIRE_UNROLL_BY_4 _Pragma("unroll 4")
#else
#define GRADWIRE_TEAM inline
#define GRADWIRE_UNROLL
#define GRADWIRE_UNROLL_BY_4
#endif

namespace gradwire::shaping {

inline constexpr int patch_rows = 8;

/// The number of items from `first` on, but at most `most`.
GRADWIRE_HD int part_of(std::int64_t count, std::int64_t first, int most) {
  return count - first < most ? static_cast<int>(count - first) : most;
}

/// A small matrix that is a member's own, or that a team shares. `Skew` more elements follow each 4 rows, and
/// spread a column over the banks of shared memory.
template <class T, int Rows, int Columns, int Skew = 0>
struct Grid {
  static constexpr int columns = Columns;

  alignas(32) T values[(Rows * Columns) + (Rows / 4 * Skew)];

  GRADWIRE_TEAM T& operator()(int row, int column) { return values[index_of(row, column)]; }
  GRADWIRE_TEAM const T& operator()(int row, int column) const { return values[index_of(row, column)]; }

  /// Calls body(row, column) for each element.
  template <class Body>
  GRADWIRE_TEAM static void each(Body body) {
    GRADWIRE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      GRADWIRE_UNROLL
      for (int column = 0; column < Columns; ++column) body(row, column);
    }
  }

 private:
  GRADWIRE_TEAM static int index_of(int row, int column) {
    return (row * Columns) + ((row >> 2) * Skew) + column;
  }
};

/// The first `width` columns of an array in the device's memory, from `corner` on.
template <class T>
struct Window {
  T* corner;
  std::int64_t stride;
  int width;
  std::int64_t rest;  ///< The array ends so many elements after the corner.

  [[nodiscard]] GRADWIRE_TEAM Window from(int top, int left) const {
    const std::int64_t skipped = (top * stride) + left;
    return {corner + skipped, stride, width - left, rest - skipped};
  }

  /// Whether each row starts at a multiple of 4 elements.
  [[nodiscard]] GRADWIRE_TEAM bool is_aligned() const {
    return reinterpret_cast<std::uintptr_t>(corner) % (4 * sizeof(T)) == 0 && stride % 4 == 0;
  }

  /// The elements that a row has. It may be negative.
  [[nodiscard]] GRADWIRE_TEAM int width_of(int row) const {
    return part_of(std::max<std::int64_t>(rest - (row * stride), 0), 0, width);
  }

  /// Gives read(element) for the first rows and columns, and read(0) where there is no element.
  template <int Rows, int Columns, class Read>
  [[nodiscard]] GRADWIRE_TEAM auto load(Read read) const {
    Grid<decltype(read(T{})), Rows, Columns> grid;
    if (!holds<Rows, Columns>()) {
      GRADWIRE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const int count = width_of(row);
        GRADWIRE_UNROLL
        for (int column = 0; column < Columns; ++column)
          grid(row, column) = read(column < count ? corner[(row * stride) + column] : T{});
      }
    } else if constexpr (Columns == 4) {
      GRADWIRE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const auto four = Four<T>::load(corner + (row * stride));
        GRADWIRE_UNROLL
        for (int column = 0; column < 4; ++column) grid(row, column) = read(four.values[column]);
      }
    } else {
      grid.each([&](int row, int column) { grid(row, column) = read(corner[(row * stride) + column]); });
    }
    return grid;
  }

  /// Leaves out what lies outside.
  template <int Rows, int Columns>
  GRADWIRE_TEAM void store(const Grid<T, Rows, Columns>& grid) const {
    if (!holds<Rows, Columns>()) {
      GRADWIRE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const int count = width_of(row);
        GRADWIRE_UNROLL
        for (int column = 0; column < Columns; ++column) {
          if (column < count) corner[(row * stride) + column] = grid(row, column);
        }
      }
    } else if constexpr (Columns == 4) {
      GRADWIRE_UNROLL
      for (int row = 0; row < Rows; ++row)
        Four<T>{{grid(row, 0), grid(row, 1), grid(row, 2), grid(row, 3)}}.store(corner + (row * stride));
    } else {
      grid.each([&](int row, int column) { corner[(row * stride) + column] = grid(row, column); });
    }
  }

 private:
  template <int Rows, int Columns>
  [[nodiscard]] GRADWIRE_TEAM bool holds() const {
    return width >= Columns && rest >= ((Rows - 1) * stride) + Columns && (Columns != 4 || is_aligned());
  }
};

template <int Width>
struct Patch {
  static constexpr int width = Width;
  template <class T>
  using Of = Grid<T, patch_rows, Width>;

  int top;
  int left;

  template <class Body>
  GRADWIRE_TEAM static void each(Body body) {
    Of<float>::each(body);
  }

  /// Gives value(row, column) for each element.
  template <class Value>
  [[nodiscard]] GRADWIRE_TEAM static auto make(Value value) {
    Of<decltype(value(0, 0))> made;
    each([&](int row, int column) { made(row, column) = value(row, column); });
    return made;
  }

  [[nodiscard]] GRADWIRE_TEAM static Of<float> zeros() { return {}; }

  template <class T>
  [[nodiscard]] GRADWIRE_TEAM Of<float> load(Window<T> window) const {
    return window.from(top, left).template load<patch_rows, Width>([](T value) { return widen(value); });
  }

  template <class T>
  GRADWIRE_TEAM void store(const Of<T>& values, Window<T> window) const {
    window.from(top, left).store(values);
  }

  // These three move the patch from and to a grid that the team shares.
  template <class Shared>
  [[nodiscard]] GRADWIRE_TEAM Of<float> read(const Shared& grid) const {
    return make([&](int row, int column) { return grid(top + row, left + column); });
  }

  template <class Shared>
  GRADWIRE_TEAM void write(const Of<float>& values, Shared& grid) const {
    each([&](int row, int column) { grid(top + row, left + column) = values(row, column); });
  }

  template <class Shared>
  GRADWIRE_TEAM void write_transposed(const Of<float>& values, Shared& grid) const {
    Grid<float, Width, patch_rows>::each(
        [&](int column, int row) { grid(left + column, top + row) = values(row, column); });
  }
};

}  // namespace gradwire::shaping
