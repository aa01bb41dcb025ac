#pragma once

// The layout of a message, for both back ends.

#include <cstdint>

#include "core/floats.hpp"
#include "gradwire/nd4j.hpp"

namespace gradwire::nd4j {

using Word = std::uint32_t;

/// A bitmap word holds the low flags of 16 elements, and above them their high flags.
inline constexpr int word_elements = 16;
inline constexpr Word low_flag = 1;
inline constexpr Word high_flag = 1U << word_elements;

GRADWIRE_HD Word lows_of(Word word) { return word & 0xFFFFU; }
GRADWIRE_HD Word highs_of(Word word) { return word >> word_elements; }
GRADWIRE_HD Word hits_of(Word word) { return lows_of(word) | highs_of(word); }

/// Without the header. The last word is spare when 16 divides the length.
GRADWIRE_HD std::int64_t bitmap_words(std::int64_t elements) { return (elements / word_elements) + 1; }

GRADWIRE_HD Word list_entry(Word index, bool negative) { return negative ? ~index : index + 1; }
GRADWIRE_HD bool is_negative(Word entry) { return (entry >> 31) != 0; }

/// The invalid entry 0 gives an index past every length.
GRADWIRE_HD Word index_of(Word entry) { return is_negative(entry) ? ~entry : entry - 1; }

enum class Fault : Word { none, no_header, format, threshold, length, count, truncated, index };

struct Header {
  Word count = 0;  ///< Entries of a list. A bitmap repeats its length here.
  Word elements = 0;
  Word threshold_bits = 0;
  Word format = 0;

  [[nodiscard]] GRADWIRE_HD static Header read(const Word* message) {
    return {message[0], message[1], message[2], message[3]};
  }

  GRADWIRE_HD void write(Word* message) const {
    message[0] = count;
    message[1] = elements;
    message[2] = threshold_bits;
    message[3] = format;
  }

  [[nodiscard]] GRADWIRE_HD bool is_bitmap() const { return format == static_cast<Word>(Format::bitmap); }
  [[nodiscard]] GRADWIRE_HD float threshold() const { return float_of(threshold_bits); }

  [[nodiscard]] GRADWIRE_HD std::int64_t message_words() const {
    return header_words + (is_bitmap() ? bitmap_words(elements) : std::int64_t{count});
  }

  /// What is wrong with it, at the start of `words` words that are meant for `wanted` elements.
  [[nodiscard]] GRADWIRE_HD Fault fault(std::int64_t words, std::int64_t wanted) const {
    if (format > static_cast<Word>(Format::bitmap)) return Fault::format;
    if (threshold_bits == 0 || threshold_bits >= infinity_bits) return Fault::threshold;
    if (elements != wanted || elements > max_elements) return Fault::length;
    if (is_bitmap() ? count != elements : count > elements) return Fault::count;
    return words < message_words() ? Fault::truncated : Fault::none;
  }
};

}  // namespace gradwire::nd4j
