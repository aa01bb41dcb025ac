#pragma once

#include <cmath>
#include <span>

#include "gradwire/view.hpp"

namespace gradwire {

/// How large the gradients of all calls were in their own types, beside float32. The device counts the bytes
/// themselves, since it alone sees a graph's replays. Those are taken to have the same mix of types.
class TypeMix {
 public:
  void add(std::span<const View> gradients) {
    for (const View& gradient : gradients) {
      own_bytes_ += static_cast<double>(gradient.bytes());
      float32_bytes_ += static_cast<double>(gradient.size) * sizeof(float);
    }
  }

  [[nodiscard]] std::int64_t in_own_types(std::int64_t float32_bytes) const {
    if (float32_bytes_ == 0) return float32_bytes;
    return std::llround(static_cast<double>(float32_bytes) * (own_bytes_ / float32_bytes_));
  }

 private:
  double own_bytes_ = 0;
  double float32_bytes_ = 0;
};

}  // namespace gradwire
