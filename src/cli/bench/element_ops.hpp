#pragma once

// The untimed work of a benchmark, written once for the CPU and the GPU: it makes data and checks results.
// None of it shares code with a codec.

#include <cmath>
#include <cstdint>
#include <variant>

#include "core/floats.hpp"

namespace gradwire::cli::bench {

/// One gradient. Each of its rows is a stretch of `source` times a factor, which is cheap enough to make
/// anew for every timed call.
struct Recipe {
  static constexpr int row_length = 384;
  static constexpr int noise_starts = 1 << 20;

  struct Row {
    const float* values;
    float factor;
  };

  const float* source = nullptr;  ///< Recorded data, or noise_starts + row_length Gaussian numbers.
  bool recorded = false;
  float row_sigma = 0;  ///< The spread of the rows' log sizes, which stay the same for every seed.
  float gain = 1;
  std::uint64_t seed = 0;

  /// Recorded data keeps its places and sizes. Every seed but 0 flips the signs of random rows.
  [[nodiscard]] GRADWIRE_HD Row row(std::int64_t index) const {
    const std::uint64_t of_row = mix(index + 1);
    const std::uint64_t of_call = mix(of_row + seed);
    if (recorded) return {source + (index * row_length), seed != 0 && of_call % 2 != 0 ? -gain : gain};
    return {source + (of_call % noise_starts), gain * expf(row_sigma * source[of_row % noise_starts])};
  }

  /// SplitMix64.
  GRADWIRE_HD static std::uint64_t mix(std::uint64_t key) {
    key *= 0x9E3779B97F4A7C15U;
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9U;
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBU;
    return key ^ (key >> 31);
  }
};

/// A few sums that stand for a whole vector, so that ranks can compare vectors without sending them.
struct Digest {
  /// The elements times weights that look random, from -1 to 1. It is linear, so a law of vectors holds for
  /// their projections, and an error shows in it at about its L2 norm.
  double projection = 0;
  double squares = 0;
  std::uint64_t hash = 0;  ///< Changes if any one element's bits do.

  GRADWIRE_HD void take(std::int64_t index, float value) {
    const std::uint64_t key = Recipe::mix(index + 1);
    const double wide = value;
    projection += wide * (static_cast<std::int32_t>(key >> 32) * 0x1p-31);
    squares += wide * wide;
    hash += (key | 1) * bits_of(value);
  }

  GRADWIRE_HD void join(const Digest& other) {
    projection += other.projection;
    squares += other.squares;
    hash += other.hash;
  }
};

/// What ND4J's formats send for a value.
struct StepRule {
  float threshold;
  bool half_steps;

  GRADWIRE_HD float operator()(float value) const {
    const float half = half_steps && value <= -threshold / 2 ? -threshold / 2 : 0;
    return fabsf(value) >= threshold ? copysignf(threshold, value) : half;
  }
};

struct AddScaled {
  float* sums;
  const float* values;
  float factor;

  GRADWIRE_HD void operator()(std::int64_t index) const { sums[index] += factor * values[index]; }
};

struct AddSteps {
  float* sums;
  const float* values;
  StepRule rule;

  GRADWIRE_HD void operator()(std::int64_t index) const { sums[index] += rule(values[index]); }
};

/// Changes the element at an index.
using Pass = std::variant<AddScaled, AddSteps>;

struct Reaches {
  const float* values;
  float size;

  GRADWIRE_HD bool operator()(std::int64_t index) const { return fabsf(values[index]) >= size; }
};

/// True for NaN too.
template <class T>
struct Differs {
  const T* found;
  const float* expected;
  float absolute;
  float relative;

  GRADWIRE_HD bool operator()(std::int64_t index) const {
    const float wanted = widen(narrow<T>(expected[index]));
    return !(fabsf(widen(found[index]) - wanted) <= absolute + (relative * fabsf(wanted)));
  }
};

struct BreaksRule {
  const float* values;
  const float* decoded;
  const float* residual;
  StepRule rule;

  GRADWIRE_HD bool operator()(std::int64_t index) const {
    const float step = rule(values[index]);
    return decoded[index] != step || residual[index] != values[index] - step;
  }
};

/// Asks something of the element at an index.
using Question = std::variant<Reaches, Differs<float>, Differs<Float16>, Differs<BFloat16>, BreaksRule>;

}  // namespace gradwire::cli::bench
