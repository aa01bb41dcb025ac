// Checks messages against a writer that follows docs/formats.md and shares no code with the library.

#include <cstring>

#include "encode/codec_rig.hpp"

namespace gradwire::test {
namespace {

using Words = std::vector<std::uint32_t>;

Words words_of(const Bytes& bytes) {
  Words words(bytes.size() / 4);
  std::memcpy(words.data(), bytes.data(), bytes.size());
  return words;
}

struct Entry {
  int position;
  int level;
};

void append_list(const std::vector<Entry>& entries, int level_bits, std::vector<bool>& bits) {
  const auto count = static_cast<int>(entries.size());
  if (count == 0) return;
  const int low = count < 1024 ? 11 - std::ilogb(count) : 0;
  std::vector<bool> upper(count < 1024 ? count + (4096 >> low) : 4096);
  for (int index = 0; index < count; ++index) {
    upper.at(count < 1024 ? (entries[index].position >> low) + index : entries[index].position) = true;
  }
  bits.insert(bits.end(), upper.begin(), upper.end());
  for (const Entry& entry : entries) {
    bits.push_back(entry.level < 0);
    for (int bit = 0; bit < low; ++bit) bits.push_back(((entry.position >> bit) & 1) != 0);
    for (int bit = 0; bit < level_bits; ++bit)
      bits.push_back((((std::abs(entry.level) - 2) >> bit) & 1) != 0);
  }
}

struct Tile {
  std::uint32_t descriptor = 0;
  Words words;
};

Tile write_tile(std::span<const float> levels) {
  std::vector<Entry> ones;
  std::vector<Entry> larger;
  int level_bits = 0;
  for (int position = 0; position < 4096; ++position) {
    const std::size_t element = (128 * (position % 128 / 4)) + (4 * (position / 128)) + (position % 4);
    const int level = element < levels.size() ? static_cast<int>(levels[element]) : 0;
    if (level != 0) (std::abs(level) == 1 ? ones : larger).push_back({position, level});
    while (std::abs(level) - 2 >= (1 << level_bits)) ++level_bits;
  }
  std::vector<bool> bits;
  append_list(ones, 0, bits);
  append_list(larger, level_bits, bits);
  Tile tile{static_cast<std::uint32_t>(ones.size() | (larger.size() << 13) | (level_bits << 26)),
            Words((bits.size() + 31) / 32)};
  for (std::size_t bit = 0; bit < bits.size(); ++bit)
    tile.words[bit / 32] |= (bits[bit] ? 1U : 0U) << (bit % 32);
  return tile;
}

/// One tensor of one segment, in which no tile is larger than the slot. The step is the encoder's choice.
struct PlainEncoder {
  PlainEncoder(int elements, double bits)
      : tiles((elements + 4095) / 4096),
        directory(2 + ((tiles + 3) / 4) + tiles),
        capacity(std::max(static_cast<int>(elements * bits / 32) - 10 - directory, 256)),
        residual(elements) {}

  Words slot(const Floats& gradient, float step) {
    Words words(directory);
    words[0] = bits_of(step);
    words[1] = first_tile;
    Floats levels(residual.size());
    for (std::size_t index = 0; index < levels.size(); ++index) {
      residual[index] += gradient[index];
      levels[index] = std::nearbyint(std::clamp(residual[index] * (1.0F / step), -32767.0F, 32767.0F));
    }
    sent.assign(levels.size(), 0);
    const int first = std::exchange(first_tile, 0);
    for (int turn = 0; turn < tiles; ++turn) {
      const int index = (first + turn) % tiles;
      const std::size_t start = std::size_t{4096} * index;
      const std::size_t end = std::min(start + 4096, levels.size());
      const Tile tile = write_tile(std::span(levels).subspan(start, end - start));
      if (std::cmp_greater(words.size() + tile.words.size(), directory + capacity)) {
        first_tile = index;
        break;
      }
      if (index % 4 == 0) words[2 + (index / 4)] = words.size() - directory;
      words[directory - tiles + index] = tile.descriptor;
      words.insert(words.end(), tile.words.begin(), tile.words.end());
      for (std::size_t element = start; element < end; ++element) {
        residual[element] = std::fma(-levels[element], step, residual[element]);
        sent[element] = std::fma(levels[element], step, 0.0F);
      }
    }
    words.resize(directory + capacity);
    return words;
  }

  int tiles;
  int directory;
  int capacity;
  int first_tile = 0;
  Floats residual;
  Floats sent;
};

using Format = DeviceTest;

TEST_P(Format, MessagesFollowTheSpecification) {
  constexpr int elements = (21 * 4096) + 77;
  for (const Pattern pattern : all_patterns) {
    for (const double bits : {0.3, 1.0, 3.0, 8.0}) {
      CodecRig rig(device(), stream(), elements, {.bits = bits, .guard = false});
      PlainEncoder plain(elements, bits);
      GradientSource source(pattern, elements, 1);
      for (std::uint32_t step = 0; step < 4; ++step) {
        SCOPED_TRACE(name_of(pattern) + " at " + std::to_string(bits) + ", step " + std::to_string(step));
        const Floats gradient = source.next(elements);
        const Bytes message = rig.encode(gradient);
        const Words words = words_of(message);
        Words expected{0x52495747, 1, 0, step, words[4], words[5]};
        const Words slot = plain.slot(gradient, float_of(words[6]));
        expected.insert(expected.end(), slot.begin(), slot.end());
        expected.resize(((expected.size() / 4) + 1) * 4);
        ASSERT_TRUE(words == expected);
        ASSERT_TRUE(same_bits(rig.residual(), plain.residual));
        ASSERT_TRUE(same_bits(rig.decode(message), plain.sent));
      }
    }
  }
}

// The example of docs/formats.md. Every later version must still read it.
TEST_P(Format, TheVersion1SampleDecodes) {
  Words words{0x52495747, 1,          0, 7, 0xCDBDA323, 0x55240062, 0x3FC00000,
              0xC0000000, 0x3F000000, 0, 0, 0x04002002, 0x12020083, 0x00000806};
  words.resize(272);
  CodecRig rig(device(), stream(), {{"bias", 2}, {"weight", 2000}}, {.bits = 1.0});
  Floats expected(2002);
  expected[0] = 1.5F;
  expected[1] = -2;
  expected[2 + 1] = 0.5F;
  expected[2 + 4] = -0.5F;
  expected[2 + 130] = 1.5F;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(words.data());
  EXPECT_TRUE(same_bits(rig.decode({bytes, bytes + (4 * words.size())}), expected));
}

TEST_P(Format, AMessageStaysWithinItsBudget) {
  for (const double bits : {0.02, 0.125, 1.0, 8.0}) {
    for (const std::int64_t elements : {1'000'003, (1 << 24) + 1}) {
      const double used =
          8.0 * static_cast<double>(Codec(device(), {{"weight", elements}}, {.bits = bits}).message_bytes());
      EXPECT_LE(used, bits * static_cast<double>(elements));
      EXPECT_GT(used, 0.98 * bits * static_cast<double>(elements));
    }
  }
}

GRADWIRE_ON_ALL_DEVICES(Format);

}  // namespace
}  // namespace gradwire::test
