#pragma once

// Residuals in 16 bits. A value is a signed whole number's square, with that sign, times a unit that its tile
// shares. Evenly spaced values would leave a quiet row or column of a tile no bits at all. The CPU and the
// GPU run the same IEEE operations.

#include <cmath>

#include "share/ops/blend_ops.hpp"

namespace gradwire::packing {

using Code = std::int16_t;

inline constexpr int tile_elements = 1024;
inline constexpr int chunk_tiles = 8;

/// The power of 4 with which the codes reach a magnitude of these bits. Another such unit changes each code
/// by a power of 2, so values that were unpacked are packed again without rounding.
GRADWIRE_HD float unit_for(native::Word largest_bits) {
  constexpr int code_bits = 15;
  const int exponent = static_cast<int>(largest_bits >> 23);
  const int wanted = ((exponent + 1) | 1) - (2 * code_bits);
  return float_of(static_cast<native::Word>(wanted < 1 ? 1 : wanted > 225 ? 225 : wanted) << 23);
}

GRADWIRE_HD Code code_of(float value, float inverse_unit) {
  constexpr float limit = 32767;
  const float root = std::sqrt(std::fabs(value) * inverse_unit);
  const float signed_root = std::copysign(root < limit ? root : limit, value);
  return static_cast<Code>(bits_of(signed_root + native::integer_grid));
}

GRADWIRE_HD float value_of(Code code, float unit) {
  const auto root = static_cast<float>(code);
  return root * std::fabs(root) * unit;
}

/// A tile has two places for its codes. Saving and undoing a step only change which of them counts.
struct Tile {
  float units[2]{};
  std::uint8_t now = 0;
  std::uint8_t before = 0;

  /// Where new values go.
  [[nodiscard]] GRADWIRE_HD int free_place() const { return 1 - before; }
  [[nodiscard]] GRADWIRE_HD float unit(int place) const { return place == 0 ? units[0] : units[1]; }

  GRADWIRE_HD void note_written(float new_unit) {
    now = static_cast<std::uint8_t>(free_place());
    (now == 0 ? units[0] : units[1]) = new_unit;
  }
};

/// Up to chunk_tiles tiles of one tensor.
struct Chunk {
  std::int64_t first_code;
  std::int64_t first_value;
  std::int64_t first_tile;
  int elements;  ///< A multiple of 4.
  int tensor;
};

/// One pass over some chunks.
struct Pass {
  enum class Kind : std::uint8_t {
    unpack,  ///< Writes the values.
    pack,    ///< Reads the values.
    blend,   ///< Does what the uses ask for, as BlendOp does.
  };

  Kind kind;
  const Chunk* chunks;
  std::int64_t count;
  Tile* tiles;
  Code* codes;
  std::int64_t second_place;  ///< How far after the first it lies. It is 0 if no step can be undone.
  float* values = nullptr;
  const ResultUse* uses = nullptr;

  /// Does one tile of a chunk. `Lanes` holds its values, and moves them from and to memory.
  template <class Lanes>
  GRADWIRE_HD void run(const Chunk& chunk, int index) const {
    const int skipped = index * tile_elements;
    if (skipped >= chunk.elements) return;
    const ResultUse use = kind == Kind::blend ? uses[chunk.tensor] : ResultUse{};
    if (kind == Kind::blend && !use.has_work()) return;
    Lanes lanes(chunk.elements - skipped < tile_elements ? chunk.elements - skipped : tile_elements);
    Tile tile = tiles[chunk.first_tile + index];
    const auto place = [&](int which) { return codes + (which * second_place) + chunk.first_code + skipped; };
    if (kind == Kind::unpack) {
      lanes.unpack(place(tile.now), tile.unit(tile.now));
      lanes.write(values + chunk.first_value + skipped);
      return;
    }
    if (use.swaps) swap_values(tile.now, tile.before);
    if (kind == Kind::pack) lanes.read(values + chunk.first_value + skipped);
    if (use.next.changes()) {
      lanes.unpack(place(tile.now), tile.unit(tile.now));
      lanes.blend(use.next, place(tile.before), tile.unit(tile.before));
    }
    if (kind == Kind::pack || use.next.changes()) {
      const float unit = unit_for(lanes.largest_bits());
      lanes.pack(place(tile.free_place()), 1 / unit);
      tile.note_written(unit);
    }
    if (use.saves) tile.before = tile.now;
    if (lanes.is_last_to_need_tile()) tiles[chunk.first_tile + index] = tile;
  }
};

void run_on_cpu(const Pass& pass, int threads);
/// Loading a kernel at its first launch may wait for the whole device, and so for a peer.
void preload_on_gpu(Device device);
void run_on_gpu(Device device, const Pass& pass, Stream stream);

}  // namespace gradwire::packing
