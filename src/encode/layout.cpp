#include "encode/layout.hpp"

#include <algorithm>

#include "core/hash.hpp"
#include "encode/tensors.hpp"

namespace gradwire::native {
namespace {

constexpr int residual_alignment = 32;
/// Each slot pays for the message's header and trailer, so its size does not depend on its neighbours.
constexpr int shared_words = header_words + trailer_words;

std::int64_t divide_up(std::int64_t value, std::int64_t by) { return (value + by - 1) / by; }

}  // namespace

double least_bits(const Segment& segment, int words) {
  if (words <= min_capacity) return 0;
  // Half a word more, so that rounding cannot lose one.
  return (words + segment.payload_at() + shared_words + 0.5) * 32 / segment.elements;
}

Layout::Layout(std::span<const TensorSpec> tensors, double bits)
    : hash(hash_in<double>(empty_hash, {&bits, 1})) {
  check_bits(bits, max_fixed_step_bits);
  check_tensors(tensors);
  for (const TensorSpec& tensor : tensors) {
    const auto index = static_cast<int>(residual_starts.size());
    residual_starts.push_back(residual_elements);
    const std::int64_t tensor_tiles = divide_up(tensor.elements, tile_elements);
    const std::int64_t parts = divide_up(tensor_tiles, max_segment_tiles);
    for (std::int64_t part = 0; part < parts; ++part) {
      const std::int64_t start = part * tensor_tiles / parts * tile_elements;
      const std::int64_t end = std::min((part + 1) * tensor_tiles / parts * tile_elements, tensor.elements);
      add_segment(index, start, static_cast<int>(end - start), tensor.elements <= max_raw_elements, bits);
    }
    residual_elements += divide_up(tensor.elements, residual_alignment) * residual_alignment;
    elements += tensor.elements;
    hash = hash_in<std::int64_t>(hash, {&tensor.elements, 1});
  }
  message_words += trailer_words - (message_words % trailer_words);
}

void Layout::add_segment(int tensor, std::int64_t start, int length, bool raw, double bits) {
  Segment segment{.start = start,
                  .slot = message_words,
                  .residual = residual_elements + start,
                  .tensor = tensor,
                  .elements = length,
                  .tiles = static_cast<int>(divide_up(length, tile_elements)),
                  .tiles_before = tiles};
  if (raw) {
    message_words += length;
    raw_elements += length;
  } else {
    const int budget = static_cast<int>(length * bits / 32) - shared_words;
    segment.capacity = std::max(budget - segment.payload_at(), min_capacity);
    message_words += segment.payload_at() + segment.capacity;
    capacity += segment.capacity;
  }
  tiles += segment.tiles;
  segments.push_back(segment);
}

}  // namespace gradwire::native
