#pragma once

#include "encode/format.hpp"

namespace gradwire::native::gpu {

/// The tensors that one launch serves. Their addresses travel as kernel arguments, so they may change from
/// step to step without a copy to the device, and a CUDA graph keeps its own.
struct Batch {
  static constexpr int max_tensors = 256;

  int first_tensor = 0;
  int tensors = 0;
  int first_segment = 0;
  int segments = 0;
  int first_tile = 0;
  int tiles = 0;
  void* data[max_tensors];
  DType dtypes[max_tensors];

  [[nodiscard]] __device__ DType dtype_of(const Segment& segment) const {
    return dtypes[segment.tensor - first_tensor];
  }
  template <class T>
  [[nodiscard]] __device__ T* elements_of(const Segment& segment) const {
    return static_cast<T*>(data[segment.tensor - first_tensor]) + segment.start;
  }
};

}  // namespace gradwire::native::gpu
