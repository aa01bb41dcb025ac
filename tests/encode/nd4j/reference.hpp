#pragma once

// ND4J's formats in the plainest form. Elements of every type are held as doubles.

#include <cstdint>
#include <vector>

#include "gradwire/nd4j.hpp"

namespace gradwire::nd4j::test {

using Reals = std::vector<double>;
using Message = std::vector<std::int32_t>;

inline constexpr DType value_types[] = {DType::float32, DType::float64, DType::float16, DType::bfloat16};

/// The nearest value of the type. The 16-bit types are reached through float32.
[[nodiscard]] double nearest(DType dtype, double value);

/// Equal for values that are the same, with two zeros and one NaN.
[[nodiscard]] std::vector<std::uint64_t> exact(const Reals& values);

struct Encoded {
  Message message;
  Reals residual;
  std::int64_t found = 0;
  std::int64_t entries = 0;
};

/// An empty gradient stands for none.
[[nodiscard]] Encoded reference_encode(DType dtype, Reals values, const Reals& gradient,
                                       const EncodeOptions& options);

[[nodiscard]] Reals reference_decode(DType dtype, Reals target, const std::vector<Message>& messages,
                                     double scale = 1);

/// Gaussian, with one in 16 a value at an edge: the threshold, its half, zero, huge, tiny or not finite.
[[nodiscard]] Reals sample(DType dtype, std::int64_t size, double threshold, unsigned seed);

}  // namespace gradwire::nd4j::test
