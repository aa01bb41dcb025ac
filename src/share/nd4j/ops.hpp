#pragma once

// The element-wise work around ND4J's codecs. The CPU and the GPU run the same functors.

#include "core/floats.hpp"
#include "encode/rounding.hpp"
#include "gradwire/device.hpp"

namespace gradwire {

/// What an operation adds up over its elements, of which there are fewer than 2^31.
struct Tally {
  std::uint32_t hits = 0;
  std::uint32_t half_hits = 0;
  std::uint32_t not_finite = 0;
  double squares = 0;
};

/// Copies a gradient into the flat float32 vector, and counts what encoding it would find.
struct SurveyGradient {
  const void* gradient;
  DType dtype;
  const float* residual;
  float threshold;
  float* flat;

  template <class T>
  GRADWIRE_HD void at(std::int64_t index, Tally& tally) const {
    const float value = widen(static_cast<const T*>(gradient)[index]);
    const float owed = residual[index] + value;
    const std::uint32_t size = magnitude_bits(owed);
    const std::uint32_t hit = size >= bits_of(threshold) ? 1 : 0;
    const std::uint32_t half = size >= bits_of(0.5F * threshold) ? 1 : 0;
    flat[index] = value;
    tally.hits += hit;
    tally.half_hits += (half - hit) & (bits_of(owed) >> 31);
    tally.not_finite += size >= native::overflow_bits ? 1 : 0;
  }
};

/// Counts the finite part of a skipped step's gradient as dropped.
struct DropGradient {
  DType dtype = DType::float32;
  const float* flat;
  float* dropped;

  template <class T>
  GRADWIRE_HD void at(std::int64_t index, Tally& /*tally*/) const {
    if (magnitude_bits(flat[index]) < native::overflow_bits) dropped[index] += flat[index];
  }
};

struct ClipResidual {
  DType dtype = DType::float32;
  float bound;
  float* residual;
  float* dropped;  ///< May be null.

  template <class T>
  GRADWIRE_HD void at(std::int64_t index, Tally& tally) const {
    const float owed = residual[index];
    if (magnitude_bits(owed) <= bits_of(bound)) return;
    const float kept = owed < 0 ? -bound : bound;
    const float lost = owed - kept;
    residual[index] = kept;
    if (dropped != nullptr) dropped[index] += lost;
    tally.squares += static_cast<double>(lost) * lost;
  }
};

struct SumSquares {
  DType dtype = DType::float32;
  const float* values;

  template <class T>
  GRADWIRE_HD void at(std::int64_t index, Tally& tally) const {
    tally.squares += static_cast<double>(values[index]) * values[index];
  }
};

struct WriteResult {
  void* result;
  DType dtype;
  const float* flat;
  float scale;
  bool skipped;

  template <class T>
  GRADWIRE_HD void at(std::int64_t index, Tally& /*tally*/) const {
    static_cast<T*>(result)[index] = narrow<T>(skipped ? float_of(nan_bits) : scale * flat[index]);
  }
};

namespace gpu {
/// Calls op.at<T>(index, tally) for each index under `count`, where T is the type of op.dtype, and adds
/// the tallies to `total` in GPU memory.
template <class Op>
void tally_elements(Device device, std::int64_t count, const Op& op, Tally* total, Stream stream);
}  // namespace gpu

}  // namespace gradwire
