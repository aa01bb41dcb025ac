#include "encode/layout.hpp"

#include <algorithm>

#include "core/divide.hpp"
#include "core/hash.hpp"
#include "encode/tensors.hpp"

namespace gradwire::native {
namespace {

constexpr int residual_alignment = 32;
/// Each slot pays for the message's header and trailer, so its size does not depend on its neighbours.
constexpr int shared_words = header_words + trailer_words;

/// All of a run's segment but where it lies outside the run.
Segment cut_segment(std::int64_t elements, int index, double bits) {
  const std::int64_t tiles = divide_up(elements, tile_elements);
  const int parts = segments_of(elements);
  const std::int64_t start = index * tiles / parts * tile_elements;
  const auto length =
      static_cast<int>(std::min((index + 1) * tiles / parts * tile_elements, elements) - start);
  Segment segment{
      .start = start, .elements = length, .tiles = static_cast<int>(divide_up(length, tile_elements))};
  if (elements > max_raw_elements) {
    const int budget = static_cast<int>(length * bits / 32) - shared_words;
    segment.capacity = std::max(budget - segment.payload_at(), min_capacity);
  }
  return segment;
}

int words_of(const Segment& segment) {
  return segment.raw() ? segment.elements : segment.payload_at() + segment.capacity;
}

}  // namespace

int segments_of(std::int64_t elements) {
  return static_cast<int>(divide_up(divide_up(elements, tile_elements), max_segment_tiles));
}

int tiles_of_segment(std::int64_t elements, int index) {
  return cut_segment(elements, index, min_bits).tiles;
}

std::int64_t slot_words(std::int64_t elements, double bits) {
  std::int64_t words = 0;
  for (int index = 0; index < segments_of(elements); ++index)
    words += words_of(cut_segment(elements, index, bits));
  return words;
}

std::int64_t framed_words(std::int64_t words) {
  return ((header_words + words) / trailer_words * trailer_words) + trailer_words;
}

float ceiling_of(DType dtype) { return dtype == DType::float16 ? largest_float16 : float_of(infinity_bits); }

std::vector<std::int64_t> residual_starts(std::span<const TensorSpec> tensors) {
  std::vector<std::int64_t> starts{0};
  for (const TensorSpec& tensor : tensors) {
    starts.push_back(starts.back() + round_up(tensor.elements, residual_alignment));
  }
  return starts;
}

double least_bits(const Segment& segment, int words) {
  if (words <= min_capacity) return 0;
  // Half a word more, so that rounding cannot lose one.
  return (words + segment.payload_at() + shared_words + 0.5) * 32 / segment.elements;
}

Layout::Layout(std::span<const TensorSpec> tensors, double bits)
    : message_starts{0}, hash(hash_in<double>(empty_hash, {&bits, 1})) {
  check_bits(bits, max_fixed_step_bits);
  check_tensors(tensors);
  const std::vector<std::int64_t> starts = residual_starts(tensors);
  std::vector<CodedRange> message;
  int histories = 0;
  for (const TensorSpec& tensor : tensors) {
    message.push_back({tensor.elements, starts[message.size()], histories, ceiling_of(tensor.dtype)});
    histories += segments_of(tensor.elements);
    hash = hash_in<std::int64_t>(hash, {&tensor.elements, 1});
  }
  add_message(message, bits);
}

Layout::Layout(std::span<const std::vector<CodedRange>> messages, double bits, std::uint64_t header_hash)
    : message_starts{0}, hash(header_hash) {
  for (const std::vector<CodedRange>& message : messages) add_message(message, bits);
}

void Layout::add_message(std::span<const CodedRange> message, double bits) {
  std::int64_t words = 0;
  for (const CodedRange& range : message) {
    for (int index = 0; index < segments_of(range.elements); ++index) {
      Segment& segment = segments.emplace_back(cut_segment(range.elements, index, bits * range.share));
      segment.slot = message_words + header_words + words;
      segment.residual = range.residual + segment.start;
      segment.tensor = ranges;
      segment.tiles_before = tiles;
      segment.history = range.first_history + index;
      segment.ceiling = range.ceiling;
      segment.dead_zone = range.dead_zone;
      words += words_of(segment);
      tiles += segment.tiles;
      capacity += segment.capacity;
      raw_elements += segment.raw() ? segment.elements : 0;
    }
    elements += range.elements;
    ++ranges;
  }
  message_words += framed_words(words);
  message_starts.push_back(message_words);
}

}  // namespace gradwire::native
