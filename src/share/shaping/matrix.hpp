#pragma once

// What the passes know of one tensor. docs/design.md describes the method.

#include "share/ops/step_status.hpp"
#include "share/shaping/geometry.hpp"
#include "share/shaping/team.hpp"

namespace gradwire::shaping {

/// A scale is kept as the bits of a float less those of 1. That is its base-2 logarithm in fixed point, to
/// within 0.09, and needs no library function whose last bit differs between devices.
using LogScale = std::int32_t;
inline constexpr float octave = 0x1p23F;
inline constexpr LogScale min_log_scale = -(16 << 23);
inline constexpr LogScale max_log_scale = 24 << 23;

GRADWIRE_HD float scale_of(LogScale log) { return float_of(bits_of(1.0F) + static_cast<std::uint32_t>(log)); }
GRADWIRE_HD LogScale log_of(float value) { return static_cast<LogScale>(bits_of(value) - bits_of(1.0F)); }
GRADWIRE_HD float rough_log2(float value) { return static_cast<float>(log_of(value)) / octave; }
GRADWIRE_HD float rough_exp2(float power) { return scale_of(static_cast<LogScale>(power * octave)); }

/// A wish travels as this many units for each octave, and at most so many octaves are granted in a step.
inline constexpr float units_per_octave = 0.25F;
inline constexpr float max_octaves = 12;
/// A scale follows about so many steps.
inline constexpr float scale_memory = 8;
/// A line is loud from this scale on. The scales' root mean square is about 1.
inline constexpr float loud_scale = 0.25F;
/// The scales that a burst has raised take about so many steps to fall back.
inline constexpr native::Word burst_memory = 64;
inline constexpr native::Word max_lessons = 1 << 16;

inline constexpr int tile_lines = 64;
/// The passes over an axis's directions and coefficients take so many lines in a job.
inline constexpr int chunk_lines = 128;
/// A byte of the live mask holds one column of a patch.
inline constexpr int rows_per_byte = patch_rows;

/// How far one axis has come. All ranks have the same.
struct AxisProgress {
  native::Word steps = 0;            ///< The finite steps, modulo 2^32.
  native::Word lessons : 24 = 0;     ///< Those of them in which some rank had a gradient, up to a limit.
  native::Word burst_steps : 8 = 0;  ///< For so many more lessons, the last burst counts as recent.
  native::Word found = 0;            ///< A bit for each direction that is not zero.

  /// The weight of this step in a running mean that forgets after about `memory` lessons. The second replaces
  /// the first, in which the columns were measured without the rows' scales.
  [[nodiscard]] GRADWIRE_HD float weight(float memory) const {
    return 1 / std::fmin(std::fmax(static_cast<float>(lessons), 1.0F), memory);
  }

  [[nodiscard]] GRADWIRE_HD bool has_scales() const { return lessons > 1; }
};

/// The sums of squares of one part of one line in this step. A column's gradient is first divided by the
/// rows' scales, so that one large element does not count twice.
struct Energies {
  float gradient;
  float result;
  float nonzeros;  ///< The elements of a column that have a gradient.
};

/// Sums over the lines of a chunk in this step.
struct ChunkSums {
  float gradient;
  float scaled_gradient;
  float weighted_size;    ///< Each line's size counts by its part of `scaled_gradient`.
  float weighted_excess;  ///< Its excess counts likewise.
  float coefficients;
  float active;  ///< The number of lines that have a gradient.
  float gaps;    ///< The number of columns in which some element has none.
  float excess;
  float loudness;
  float loud_excess;  ///< Each line's excess counts by its loudness.
  float scale_squares;
};

/// What follows from all chunks of an axis in this step.
struct AxisSummary {
  float mean_excess;
  float mean_change;
  float least_size;  ///< See Wishes.
  LogScale scale_level;
  bool rests;  ///< The lines send no coefficients.
};

/// A chunk's dot products of directions and of coefficients or pulls fill a square of this side.
inline constexpr int square_side = 2 * max_directions;

/// A row's recent energies, in the steps in which this rank had a gradient for it.
struct RowHealth {
  float gradient = 0;
  float result = 0;
};

struct GradientHealth {
  float last = 0;    ///< The last gradient's energy.
  float recent = 0;  ///< Over `weight`, it is the mean energy of the recent ones.
  float weight = 0;
};

/// The rows or the columns of a tensor. Arrays over directions and lines have the lines next to each other.
struct Lines {
  std::int64_t count = 0;
  int directions = 0;
  int parts = 0;  ///< A line is summed in so many parts, by a job each.
  int part_elements = 0;
  // These last from step to step, and are null where the geometry has none.
  AxisProgress* progress = nullptr;
  LogScale* scales = nullptr;
  float* basis = nullptr;  ///< The directions. They are orthonormal or zero.
  // These two lie in the side: this rank's own before the exchange, and the mean after it.
  float* wishes = nullptr;
  float* coefficients = nullptr;
  // These last only for a step.
  float* errors = nullptr;       ///< What rounding left of this rank's coefficients.
  float* pulls = nullptr;        ///< Where the results pull each direction. It overwrites the errors.
  float* later_parts = nullptr;  ///< The coefficients or the pulls of all parts but the first.
  Energies* energies = nullptr;  ///< For each part. JoinSide leaves the whole gradient's in the first.
  ChunkSums* sums = nullptr;
  AxisSummary* summary = nullptr;
  float* squares = nullptr;  ///< One for each chunk, if there are directions.

  [[nodiscard]] GRADWIRE_HD std::int64_t chunks() const { return (count + chunk_lines - 1) / chunk_lines; }

  /// Up to `most` lines from `first` on, of so many vectors.
  template <class T>
  [[nodiscard]] GRADWIRE_TEAM Window<T> window(T* values, int vectors, std::int64_t first, int most) const {
    return {values + first, count, part_of(count, first, most), (vectors * count) - first};
  }

  template <class Team>
  [[nodiscard]] GRADWIRE_TEAM float total(const Team& team, float ChunkSums::* kind) const {
    return team.sum(chunks(), [&](std::int64_t chunk) { return sums[chunk].*kind; });
  }

  /// The sum over a line's parts, in the type `Sum`.
  template <class Sum = float>
  [[nodiscard]] GRADWIRE_TEAM Sum of_line(std::int64_t line, float Energies::* kind) const {
    Sum sum = 0;
    for (int part = 0; part < parts; ++part) sum += static_cast<Sum>(energies[(part * count) + line].*kind);
    return sum;
  }

  /// A chunk's square, or its beginning as a smaller square.
  [[nodiscard]] GRADWIRE_TEAM Window<float> square(std::int64_t chunk, int side) const {
    return {squares + (chunk * square_side * square_side), side, side, std::int64_t{side} * side};
  }
};

struct Matrix {
  void* data = nullptr;  ///< The gradient, and then the result.
  DType dtype = DType::float32;
  std::int64_t elements = 0;
  float* residual = nullptr;
  /// A bit for each element that is known to have had a gradient recently. Only those get a share of the
  /// directions, so an element without a gradient stays exactly zero. It is null for a tensor of blocks.
  std::uint8_t* live = nullptr;
  float* unit = nullptr;  ///< The side's first element. It is 0 if there are no wishes.
  Lines axes[2];
  GradientHealth* health = nullptr;
  RowHealth* row_health = nullptr;

  [[nodiscard]] GRADWIRE_HD bool is_blocks() const { return live == nullptr; }
  /// After the exchange: whether any rank had a gradient to learn from.
  [[nodiscard]] GRADWIRE_HD bool teaches() const { return unit != nullptr && native::is_step_size(*unit); }
  /// After the exchange: whether some rank had a gradient for every element. Blocks cannot tell.
  [[nodiscard]] GRADWIRE_HD bool is_full() const { return unit[full_flag] > 0; }
  /// After the exchange: whether some rank had a burst in the lines of this axis.
  [[nodiscard]] GRADWIRE_HD bool had_burst(int axis) const { return unit[burst_flags + axis] > 0; }
};

/// One team's share of a pass. Each pass says what the numbers mean.
struct Job {
  int matrix = 0;
  int axis = 0;
  int block = 0;
  int part = 0;
};

/// What all passes of a bucket are given.
struct Step {
  Matrix* matrices;
  StepStatus* status;

  [[nodiscard]] GRADWIRE_HD bool failed() const { return status->not_finite != 0; }
};

}  // namespace gradwire::shaping
