#pragma once

// The element-wise work on either side of a dense all-reduce. The CPU and the GPU run the same functors.

#include "core/floats.hpp"
#include "gradwire/device.hpp"

namespace gradwire {

/// Scales a gradient into the float32 array that is reduced. Dividing first keeps the sum from overflowing.
struct PackDense {
  const void* gradient;
  DType dtype;
  float scale;
  float* packed;
  float* not_finite;  ///< Reduced with the rest, so every rank learns of it.

  template <class T>
  GRADWIRE_HD void at(std::int64_t index) const {
    const float value = widen(static_cast<const T*>(gradient)[index]);
    const bool finite = magnitude_bits(value) < infinity_bits;
    packed[index] = finite ? value * scale : 0;
    if (!finite) *not_finite = 1;
  }
};

struct UnpackDense {
  void* result;
  DType dtype;
  const float* packed;
  const float* not_finite;
  float* dropped;  ///< May be null.

  template <class T>
  GRADWIRE_HD void at(std::int64_t index) const {
    const bool skipped = *not_finite != 0;
    static_cast<T*>(result)[index] = narrow<T>(skipped ? float_of(nan_bits) : packed[index]);
    if (skipped && dropped != nullptr) dropped[index] += packed[index];
  }
};

struct DenseCounts {
  std::int64_t steps;
  std::int64_t skipped_steps;
};

/// Counts the step, and clears the flag for the next one.
struct FinishDense {
  DType dtype = DType::float32;
  float* not_finite;
  DenseCounts* counts;

  template <class T>
  GRADWIRE_HD void at(std::int64_t /*index*/) const {
    ++counts->steps;
    counts->skipped_steps += *not_finite != 0 ? 1 : 0;
    *not_finite = 0;
  }
};

namespace gpu {
/// Calls step.at<T>(index) for each index under `count`, where T is the type of step.dtype.
template <class Step>
void for_each_element(Device device, std::int64_t count, const Step& step, Stream stream);
}  // namespace gpu

}  // namespace gradwire
