#pragma once

// The native message format, as docs/formats.md defines it. Shared by the CPU and the GPU.

#include <bit>
#include <cstdint>

#include "core/floats.hpp"

namespace gradwire::native {

static_assert(std::endian::native == std::endian::little, "messages are little-endian words");

using Word = std::uint32_t;

inline constexpr Word magic = 0x52495747U;  // "GWIR"
inline constexpr Word format_version = 1;
inline constexpr Word not_finite_flag = 1;

struct MessageHeader {
  Word magic;
  Word version;
  Word flags;
  Word step_number;  ///< Modulo 2^32.
  std::uint64_t layout_hash;
};
inline constexpr int header_words = sizeof(MessageHeader) / sizeof(Word);
/// A message ends with 1 to 4 zero words: readers fetch the word after a tile, in aligned groups of four.
inline constexpr int trailer_words = 4;

inline constexpr int tile_elements = 4096;
inline constexpr int max_level = 32767;
inline constexpr int max_tile_words = 2176;
/// Any tile fits this many words once its levels are clamped to 1.
inline constexpr int min_capacity = 256;
inline constexpr int max_segment_tiles = 4096;
/// Tensors up to this length travel as float32.
inline constexpr int max_raw_elements = 1024;
/// A list this long has a bitmap for its upper part.
inline constexpr int bitmap_entries = 1024;
inline constexpr int tiles_per_offset = 4;

/// The dead zone of rounding to nearest. That of rounding toward zero is 1.
inline constexpr float nearest_dead_zone = 0.5F;

/// A magnitude under so many step sizes sends nothing. The width changes evenly over a segment's first steps.
struct DeadZone {
  static constexpr Word settling_steps = 128;

  float first = nearest_dead_zone;
  float settled = nearest_dead_zone;

  [[nodiscard]] GRADWIRE_HD float after(Word steps) const {
    if (steps >= settling_steps) return settled;
    return first + ((settled - first) * static_cast<float>(steps) / settling_steps);
  }
};

/// Between these, a step size and its inverse are normal numbers.
inline constexpr float min_step_size = 0x1p-120F;
inline constexpr float max_step_size = 0x1p126F;

template <class Real>
GRADWIRE_HD bool is_step_size(Real step_size) {
  return step_size >= min_step_size && step_size <= max_step_size;
}

GRADWIRE_HD int bit_length(Word value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(static_cast<int>(value));
#else
  return static_cast<int>(std::bit_width(value));
#endif
}

/// Maps an element of a tile to its position, and back. A GPU lane that loads coalesced groups of four thus
/// owns consecutive positions, and a dense row is spread over all lanes.
GRADWIRE_HD int transposed(int index) { return ((index & 0x7C) << 5) | ((index >> 5) & 0x7C) | (index & 3); }

/// Where one list lies in its tile, in bits.
struct List {
  int count;
  int low_bits;  ///< 0 exactly when the upper part is a bitmap, or the list is empty.
  int field_bits;
  int upper_start;
  int fields_start;

  [[nodiscard]] GRADWIRE_HD int upper_bits() const { return fields_start - upper_start; }
  [[nodiscard]] GRADWIRE_HD int end() const { return fields_start + (count * field_bits); }
};

GRADWIRE_HD List list_at(int start, int count, int level_bits) {
  if (count == 0) return {0, 0, 0, start, start};
  const int low_bits = count < bitmap_entries ? 12 - bit_length(count) : 0;
  const int upper_bits = count < bitmap_entries ? count + (tile_elements >> low_bits) : tile_elements;
  return {count, low_bits, 1 + low_bits + level_bits, start, start + upper_bits};
}

/// What a descriptor says of a tile. It fixes the tile's layout and size.
struct TileShape {
  int ones = 0;        ///< Entries of level 1 or -1.
  int larger = 0;      ///< All other entries.
  int level_bits = 0;  ///< Bits for a larger entry's |level| - 2.

  GRADWIRE_HD static TileShape of_levels(int ones, int larger, int top_level) {
    return {ones, larger, larger > 0 ? bit_length(top_level - 2) : 0};
  }
  GRADWIRE_HD static TileShape of_descriptor(Word word) {
    return {static_cast<int>(word & 0x1FFFU), static_cast<int>((word >> 13) & 0x1FFFU),
            static_cast<int>(word >> 26)};
  }

  [[nodiscard]] GRADWIRE_HD Word descriptor() const { return ones | (larger << 13) | (level_bits << 26); }
  [[nodiscard]] GRADWIRE_HD bool valid() const { return ones + larger <= tile_elements && level_bits <= 15; }
  [[nodiscard]] GRADWIRE_HD List ones_list() const { return list_at(0, ones, 0); }
  [[nodiscard]] GRADWIRE_HD List larger_list() const {
    return list_at(ones_list().end(), larger, level_bits);
  }
  [[nodiscard]] GRADWIRE_HD int words() const { return (larger_list().end() + 31) / 32; }
};

/// A range of one tensor's elements that has its own step size and its own slot in the message.
struct Segment {
  std::int64_t start = 0;     ///< Its first element in the tensor.
  std::int64_t slot = 0;      ///< Its first word in the message.
  std::int64_t residual = 0;  ///< Its first element among the residuals; a multiple of 4.
  int tensor = 0;
  int elements = 0;
  int tiles = 0;
  int tiles_before = 0;  ///< In earlier segments.
  int capacity = 0;      ///< Words for tiles. 0 marks a raw segment, whose slot holds float32 values.
  int history = 0;       ///< Its place among the segment histories.
  float ceiling = 0;     ///< No level may decode to more.
  DeadZone dead_zone{};

  [[nodiscard]] GRADWIRE_HD bool raw() const { return capacity == 0; }
  /// The room for tiles, in bits an element.
  [[nodiscard]] GRADWIRE_HD float bits() const {
    return 32.0F * static_cast<float>(capacity) / static_cast<float>(elements);
  }
  [[nodiscard]] GRADWIRE_HD int elements_in(int tile) const {
    const int left = elements - (tile * tile_elements);
    return left < tile_elements ? left : tile_elements;
  }
  /// The tile that is sent `turn` places after `first_tile`.
  [[nodiscard]] GRADWIRE_HD int tile_in_turn(int first_tile, int turn) const {
    return first_tile + turn < tiles ? first_tile + turn : first_tile + turn - tiles;
  }

  // The parts of a slot that is not raw, in words from its start.
  static constexpr int step_size_at = 0;
  static constexpr int first_tile_at = 1;
  static constexpr int offsets_at = 2;
  [[nodiscard]] GRADWIRE_HD int descriptors_at() const {
    return offsets_at + ((tiles + tiles_per_offset - 1) / tiles_per_offset);
  }
  [[nodiscard]] GRADWIRE_HD int payload_at() const { return descriptors_at() + tiles; }
};

/// Enters a tile that lies `offset` words into the payload in the directory of a zeroed slot.
GRADWIRE_HD void list_in_directory(const Segment& segment, Word* slot, int tile, TileShape shape,
                                   int offset) {
  slot[segment.descriptors_at() + tile] = shape.descriptor();
  if (tile % tiles_per_offset == 0) slot[Segment::offsets_at + (tile / tiles_per_offset)] = offset;
}

struct FoundTile {
  TileShape shape;
  float step_size = 0;
  int start = 0;       ///< In words from the start of the slot.
  bool valid = false;  ///< If so, the tile lies inside the slot.
};

/// Looks a tile up in a slot whose words may be anything.
GRADWIRE_HD FoundTile find_tile(const Segment& segment, const Word* slot, int tile) {
  const Word step_size_bits = slot[Segment::step_size_at];
  const Word first_tile = slot[Segment::first_tile_at];
  const Word* descriptors = slot + segment.descriptors_at();
  const int group = tile - (tile % tiles_per_offset);
  std::uint64_t offset = slot[Segment::offsets_at + (tile / tiles_per_offset)];
  for (int index = 1; index < tiles_per_offset; ++index) {
    const int next = group + index;
    if (next > tile) continue;
    const int words = TileShape::of_descriptor(descriptors[next - 1]).words();
    offset = static_cast<Word>(next) == first_tile ? 0 : offset + words;
  }
  const TileShape shape = TileShape::of_descriptor(descriptors[tile]);
  if (shape.descriptor() == 0) offset = 0;
  const bool valid = shape.valid() && offset + shape.words() <= static_cast<Word>(segment.capacity) &&
                     is_step_size(float_of(step_size_bits)) && first_tile < static_cast<Word>(segment.tiles);
  if (!valid) return {};
  return {shape, float_of(step_size_bits), segment.payload_at() + static_cast<int>(offset), true};
}

}  // namespace gradwire::native
