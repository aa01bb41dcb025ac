#include "encode/inspect.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/fail.hpp"
#include "encode/cpu/tile_kernels.hpp"
#include "encode/faults.hpp"

namespace gradwire {
namespace native {
namespace {

bool all_zero(const Word* from, const Word* to) {
  return std::all_of(from, to, [](Word word) { return word == 0; });
}

/// Checks a message's slots, and tallies their levels.
class Inspector {
 public:
  Inspector(const Word* message, const Layout& layout, int rank)
      : message_(message), layout_(layout), rank_(rank) {}

  MessageInfo run() {
    MessageHeader header{};
    std::memcpy(&header, message_, sizeof header);
    if ((header.flags & ~not_finite_flag) != 0) refuse("it has unknown flags");
    info_ = {.step_number = header.step_number,
             .finite = header.flags == 0,
             .elements = layout_.elements,
             .entries = layout_.raw_elements,
             .least_bits = min_bits};
    const Word* end = message_ + header_words;
    for (const Segment& segment : layout_.segments) {
      const Word* slot = message_ + segment.slot;
      end = segment.raw() ? check_raw(segment, slot) : check_slot(segment, slot);
    }
    if (!all_zero(end, message_ + layout_.message_words)) refuse("it does not end with zeros");

    info_.used_bytes = bytes_in(layout_.message_words - layout_.capacity + used_words_);
    if (layout_.capacity > 0)
      info_.slot_fill = static_cast<double>(used_words_) / static_cast<double>(layout_.capacity);
    summarise_levels();
    return info_;
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    fail(ErrorCode::bad_message, name_message(rank_), " is damaged: ", why...);
  }

  const Word* check_raw(const Segment& segment, const Word* slot) const {
    const Word* end = slot + segment.elements;
    if (std::any_of(slot, end, [](Word word) { return magnitude_bits(float_of(word)) >= overflow_bits; })) {
      refuse("a value of tensor ", segment.tensor, " is not finite");
    }
    return end;
  }

  const Word* check_slot(const Segment& segment, const Word* slot) {
    const float step_size = float_of(slot[Segment::step_size_at]);
    if (!is_step_size(step_size)) refuse("tensor ", segment.tensor, " has the step size ", step_size);
    if (slot[Segment::first_tile_at] >= static_cast<Word>(segment.tiles)) {
      refuse("tensor ", segment.tensor, " starts at a tile that it does not have");
    }
    int used = 0;
    for (int turn = 0; turn < segment.tiles; ++turn) {
      const int tile = segment.tile_in_turn(static_cast<int>(slot[Segment::first_tile_at]), turn);
      const FoundTile found = find_tile(segment, slot, tile);
      const int words = found.shape.words();
      const bool in_place = found.valid && (words == 0 || found.start == segment.payload_at() + used);
      if (!in_place || !tally_tile(slot + found.start, found, segment.elements_in(tile))) {
        refuse("tile ", (segment.start / tile_elements) + tile, " of tensor ", segment.tensor,
               " contradicts its slot");
      }
      used += words;
    }
    const Word* payload = slot + segment.payload_at();
    if (!all_zero(payload + used, payload + segment.capacity))
      refuse("tensor ", segment.tensor, " has stray bits");

    used_words_ += used;
    info_.least_bits = std::max(info_.least_bits, least_bits(segment, used));
    info_.smallest_step_size =
        info_.smallest_step_size > 0 ? std::min<double>(info_.smallest_step_size, step_size) : step_size;
    info_.largest_step_size = std::max<double>(info_.largest_step_size, step_size);
    return payload + segment.capacity;
  }

  /// A position that comes twice, or lies past the tile's end, leaves too few levels.
  bool tally_tile(const Word* words, const FoundTile& found, int elements) {
    const TileShape shape = found.shape;
    if (shape.descriptor() == 0) return true;
    levels_.fill(0);
    if (!kernels_.accumulate(words, shape, 1, levels_.data())) return false;
    int entries = 0;
    for (int element = 0; element < elements; ++element) {
      const float level = levels_[transposed(element)];
      sent_[entries] = static_cast<int>(level);
      entries += level != 0 ? 1 : 0;
    }
    int top_level = 0;
    for (const int level : std::span(sent_).first(entries)) {
      top_level = std::max(top_level, std::abs(level));
      if (top_level > max_level) return false;
      ++counts_[level + max_level];
    }
    info_.entries += entries;
    info_.largest_level = std::max(info_.largest_level, top_level);
    const int last_bits = shape.larger_list().end() % 32;
    return entries == shape.ones + shape.larger &&
           shape.level_bits == TileShape::of_levels(shape.ones, shape.larger, top_level).level_bits &&
           (last_bits == 0 || words[shape.words() - 1] >> last_bits == 0) &&
           std::isfinite(static_cast<float>(top_level) * found.step_size);
  }

  void summarise_levels() {
    const std::int64_t coded = layout_.elements - layout_.raw_elements;
    counts_[max_level] = layout_.elements - info_.entries;
    for (const std::int64_t count : counts_) {
      if (count == 0) continue;
      const double share = static_cast<double>(count) / static_cast<double>(coded);
      info_.entropy_bits -= share * std::log2(share);
    }
  }

  const Word* message_;
  const Layout& layout_;
  int rank_;
  const TileKernels& kernels_ = kernels_for(best_simd());
  MessageInfo info_;
  std::int64_t used_words_ = 0;
  std::vector<std::int64_t> counts_ = std::vector<std::int64_t>((2 * max_level) + 1);
  std::array<float, tile_elements> levels_{};  ///< By position.
  std::array<int, tile_elements> sent_{};
};

}  // namespace

MessageInfo inspect(const Word* message, const Word* first, const Layout& layout, int rank) {
  MessageHeader header{};
  MessageHeader first_header{};
  std::memcpy(&header, message, sizeof header);
  std::memcpy(&first_header, first, sizeof header);
  const HeaderCheck check = check_header(header, first_header, layout.hash);
  if (check.fault != HeaderFault::none) raise_header_fault(check, rank);
  return Inspector(message, layout, rank).run();
}

}  // namespace native

MessageInfo inspect_message(ConstView message, std::span<const TensorSpec> tensors, double bits) {
  if (message.device.is_cuda()) fail(ErrorCode::invalid_argument, "inspect_message needs host memory");
  const native::Layout layout(tensors, bits);
  if (std::cmp_not_equal(message.bytes(), layout.bytes())) {
    fail(ErrorCode::bad_message, "the message has ", message.bytes(),
         " bytes, but its tensors and budget give ", layout.bytes());
  }
  // A copy, since the bytes need not be aligned.
  std::vector<native::Word> words(layout.message_words);
  std::memcpy(words.data(), message.data, message.bytes());
  return native::inspect(words.data(), words.data(), layout, native::lone_message);
}

}  // namespace gradwire
