#pragma once

#include <span>
#include <vector>

#include "encode/format.hpp"
#include "gradwire/codec.hpp"

namespace gradwire::native {

/// A tensor, or a part of one, that is coded on its own. Its segments and their slots depend on its length
/// and the budget alone.
struct CodedRange {
  std::int64_t elements = 0;
  std::int64_t residual = 0;  ///< Its first element among the residuals; a multiple of 4.
  int first_history = 0;
  float ceiling = 0;  ///< See ceiling_of.
  double share = 1;   ///< Its budget over that of the message.
  DeadZone dead_zone{};
};

[[nodiscard]] constexpr std::int64_t bytes_in(std::int64_t words) {
  return words * std::int64_t{sizeof(Word)};
}

[[nodiscard]] int segments_of(std::int64_t elements);
/// The tiles in segment number `index` of a range.
[[nodiscard]] int tiles_of_segment(std::int64_t elements, int index);
/// What a range's slots take of a message.
[[nodiscard]] std::int64_t slot_words(std::int64_t elements, double bits);
/// The size of a message whose slots take `words`.
[[nodiscard]] std::int64_t framed_words(std::int64_t words);
/// The largest value that a result of this type can hold. What is beyond it stays in the residual.
[[nodiscard]] float ceiling_of(DType dtype);
/// Where each tensor's residual starts, on a cache line, and last where they end.
[[nodiscard]] std::vector<std::int64_t> residual_starts(std::span<const TensorSpec> tensors);

/// How ranges are cut into segments, and where their slots lie. One layout may span several messages, end to
/// end, so that one launch serves them all; the coder reads and writes only the first header.
struct Layout {
  /// One message of whole tensors, with a hash of their lengths and the budget.
  Layout(std::span<const TensorSpec> tensors, double bits);
  Layout(std::span<const std::vector<CodedRange>> messages, double bits, std::uint64_t header_hash);

  [[nodiscard]] std::int64_t bytes() const { return bytes_in(message_words); }

  std::vector<Segment> segments;
  std::vector<std::int64_t> message_starts;  ///< In words, and last where they end.
  std::int64_t elements = 0;
  std::int64_t raw_elements = 0;
  std::int64_t capacity = 0;       ///< Over all slots.
  std::int64_t message_words = 0;  ///< Over all messages.
  int ranges = 0;
  int tiles = 0;
  std::uint64_t hash = 0;

 private:
  void add_message(std::span<const CodedRange> message, double bits);
};

/// The smallest budget that gives `segment` a capacity of `words`.
[[nodiscard]] double least_bits(const Segment& segment, int words);

}  // namespace gradwire::native
