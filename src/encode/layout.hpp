#pragma once

#include <span>
#include <vector>

#include "encode/format.hpp"
#include "gradwire/codec.hpp"

namespace gradwire::native {

/// How a list of tensors is cut into segments, and where their slots and residuals lie. A tensor's segments
/// and slot sizes depend on its length and the budget alone.
struct Layout {
  Layout(std::span<const TensorSpec> tensors, double bits);

  std::vector<Segment> segments;
  std::vector<std::int64_t> residual_starts;  ///< One for each tensor.
  std::int64_t residual_elements = 0;         ///< With the zeros that pad each tensor to a cache line.
  std::int64_t elements = 0;
  std::int64_t raw_elements = 0;
  std::int64_t capacity = 0;  ///< Over all slots.
  std::int64_t message_words = header_words;
  int tiles = 0;
  std::uint64_t hash = 0;  ///< Of the lengths and the budget.

 private:
  void add_segment(int tensor, std::int64_t start, int length, bool raw, double bits);
};

/// The smallest budget that gives `segment` a capacity of `words`.
[[nodiscard]] double least_bits(const Segment& segment, int words);

}  // namespace gradwire::native
