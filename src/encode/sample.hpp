#pragma once

// The sample from which a segment's step size is chosen, and the size of message that it predicts.

#include <cmath>

#include "encode/rounding.hpp"

// One warp runs the policy once, so fetching its instructions costs more than running them.
#ifdef __CUDA_ARCH__
#define GRADWIRE_KEEP_LOOP _Pragma("unroll 1")
#else
#define GRADWIRE_KEEP_LOOP
#endif

namespace gradwire::native {

/// A sample is made of groups of this many neighbours, which cost one memory access.
inline constexpr int group_elements = 4;

/// Which groups of a segment one step samples: one from each of `count` equal stretches, or all.
struct SampledGroups {
  int total = 0;
  int count = 0;
  Word seed = 0;

  GRADWIRE_HD SampledGroups(const Segment& segment, Word step_number)
      : total((segment.elements + group_elements - 1) / group_elements),
        seed(step_number * 0x9E3779B9U),
        shift_(shift_for(segment)) {
    count = total < (1 << shift_) ? total : 1 << shift_;
  }

  /// The first element of the group with this index.
  [[nodiscard]] GRADWIRE_HD int element(int index) const {
    if (count == total) return index * group_elements;
    const auto from = static_cast<int>((std::int64_t{index} * total) >> shift_);
    const auto to = static_cast<int>(((std::int64_t{index} + 1) * total) >> shift_);
    Word hash = (seed + index) * 0x85EBCA6BU;
    hash = (hash ^ (hash >> 15)) * 0xC2B2AE35U;
    return (from + static_cast<int>((std::uint64_t{hash} * (to - from)) >> 32)) * group_elements;
  }

 private:
  /// The fewer elements a budget sends, the more it takes to count them to a few percent.
  GRADWIRE_HD static int shift_for(const Segment& segment) {
    const int words_per_tile = segment.capacity / segment.tiles;
    if (words_per_tile >= 96) return 12;
    return words_per_tile >= 48 ? 13 : 14;
  }

  int shift_;
};

/// Magnitudes by exponent and four bits of mantissa. Zeros are left out.
struct Histogram {
  static constexpr int bins = 4096;
  static constexpr int bin_shift = 19;

  /// While it is filled, the count in each bin. Then the count in that bin and all higher ones.
  Word counts[bins];
  Word largest_bits;

  /// About how many magnitudes pass `threshold`, once the counts are cumulative.
  [[nodiscard]] GRADWIRE_HD float above(float threshold) const {
    const Word bits = bits_of(threshold);
    const Word bin = bits >> bin_shift;
    const float fraction = static_cast<float>(bits - (bin << bin_shift)) / (1 << bin_shift);
    return static_cast<float>(counts[bin]) - (static_cast<float>(counts[bin] - counts[bin + 1]) * fraction);
  }
};

/// All integers, so the order in which it is filled does not matter.
struct Sample {
  Histogram sums;       ///< It counts residual plus gradient.
  Histogram gradients;  ///< It counts the gradient alone.

  Word elements;  ///< Zeros included.
};

/// List::end() for an average count, which need not be whole.
GRADWIRE_HD float average_list_bits(float count) {
  if (count >= bitmap_entries) return tile_elements + count;
  if (count < 1) return 15 * count;
  const int low_bits = 12 - bit_length(static_cast<Word>(count));
  return (count * static_cast<float>(low_bits + 2)) + static_cast<float>(tile_elements >> low_bits);
}

/// Predicts payloads as if the sampled magnitudes were spread evenly over the tiles.
struct SizeModel {
  float tiles;
  float to_tile;   ///< From a count in the sample to one in a tile.
  float rounding;  ///< By how many step sizes a magnitude may fall short of its level.

  GRADWIRE_HD SizeModel(const Segment& segment, Word sampled, float dead_zone)
      : tiles(static_cast<float>(segment.tiles)),
        to_tile(static_cast<float>(segment.elements) / (static_cast<float>(sampled) * tiles)),
        rounding(1 - dead_zone) {}

  [[nodiscard]] GRADWIRE_HD float words(const Histogram& histogram, float step_size) const {
    const auto reaching = [&](int level) {
      return histogram.above((static_cast<float>(level) - rounding) * step_size) * to_tile;
    };
    const float entries = reaching(1);
    const float larger = reaching(2);
    constexpr float padding = 16;
    // In a sparse message, many larger levels mean heavy tails. Their entries cluster, and so cost less.
    const float sparseness = std::fmax(1 - (entries / bitmap_entries), 0.0F);
    const float clustering = 1 - std::fmin(0.115F * sparseness, 2 * larger / (entries + 1e-9F));
    float bits = (clustering * average_list_bits(entries - larger)) + average_list_bits(larger) +
                 (padding * std::fmin(entries, 1.0F));
    // One entry that needs another level bit costs that bit for all larger entries of its tile.
    GRADWIRE_KEEP_LOOP
    for (int bit = 0; bit < 15; ++bit) {
      const float needing = reaching(2 + (1 << bit));
      if (needing == 0) break;
      bits += std::fmax(needing, larger * std::fmin(needing, 1.0F));
    }
    return bits * tiles / 32;
  }
};

}  // namespace gradwire::native
