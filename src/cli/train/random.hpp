#pragma once

#include <cstdint>

namespace gradwire::cli::train {

/// SplitMix64. The distributions of <random> differ between standard libraries, and every rank must draw the
/// same weights and batches.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31);
  }

  /// In [-1, 1).
  float symmetric() { return (static_cast<float>(next() >> 40) * 0x1p-23F) - 1; }

  /// Random(state()) goes on with the same numbers.
  [[nodiscard]] std::uint64_t state() const { return state_; }

 private:
  std::uint64_t state_;
};

}  // namespace gradwire::cli::train
