#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "core/fail.hpp"
#include "encode/nd4j/format.hpp"

namespace gradwire::nd4j {
namespace {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(ErrorCode::bad_message, "the ND4J message ", parts...);
}

std::int32_t as_signed(Word word) { return static_cast<std::int32_t>(word); }

/// The words of a message at any address.
struct Words {
  const std::byte* bytes;
  std::int64_t size;

  Word operator[](std::int64_t index) const {
    Word word = 0;
    std::memcpy(&word, bytes + (index * sizeof word), sizeof word);
    return word;
  }
};

Words words_of(ConstView message) {
  if (message.dtype != DType::int32 && message.dtype != DType::uint8) {
    fail(ErrorCode::invalid_argument, "a message is a view of int32 or uint8, not of ",
         name_of(message.dtype));
  }
  if (message.device.is_cuda()) {
    fail(ErrorCode::invalid_argument, "inspect needs a message on the CPU, not on ", name_of(message.device));
  }
  if (message.size < 0) fail(ErrorCode::invalid_argument, "the message has size ", message.size);
  const std::size_t bytes = message.bytes();
  if (bytes < header_words * sizeof(Word)) reject("is truncated: its ", bytes, " bytes hold no header");
  if (bytes % sizeof(Word) != 0) reject("is truncated: its ", bytes, " bytes are not whole words");
  if (message.data == nullptr) fail(ErrorCode::invalid_argument, "the message is null");
  return {static_cast<const std::byte*>(message.data), static_cast<std::int64_t>(bytes / sizeof(Word))};
}

void check_header(const Header& header, std::int64_t words, std::int64_t elements) {
  switch (header.fault(words, elements)) {
    case Fault::format:
      reject("has the unknown format ", as_signed(header.format));
    case Fault::threshold:
      reject("has the threshold ", header.threshold(), ", which is not a finite number above 0");
    case Fault::length:
      if (header.elements > max_elements) reject("has the length ", as_signed(header.elements));
      fail(ErrorCode::mismatch, "the ND4J message has the length ", header.elements, ", not ", elements);
    case Fault::count:
      reject("has the count ", as_signed(header.count), ", which contradicts its length ", header.elements);
    case Fault::truncated:
      reject("is truncated: it has ", words, " of its ", header.message_words(), " words");
    default:
      if (words > header.message_words()) {
        reject("is too long: it has ", words, " words, and its header says ", header.message_words());
      }
  }
}

void check_distinct(Words words) {
  std::vector<Word> indices;
  indices.reserve(static_cast<std::size_t>(words.size));
  for (std::int64_t at = header_words; at < words.size; ++at) indices.push_back(index_of(words[at]));
  std::sort(indices.begin(), indices.end());
  const auto twice = std::adjacent_find(indices.begin(), indices.end());
  if (twice != indices.end()) reject("has a repeated index: it names element ", *twice, " twice");
}

void inspect_list(Words words, MessageInfo& info) {
  bool ascending = true;
  std::int64_t previous = -1;
  for (std::int64_t at = header_words; at < words.size; ++at) {
    const Word entry = words[at];
    if (index_of(entry) >= info.elements) {
      reject("has the index ", as_signed(entry), " in word ", at,
             ", which is out of range: sizes go from 1 to ", info.elements);
    }
    ascending = ascending && index_of(entry) > previous;
    previous = index_of(entry);
    info.negative += is_negative(entry) ? 1 : 0;
  }
  info.entries = words.size - header_words;
  if (!ascending) check_distinct(words);
}

void inspect_bitmap(Words words, MessageInfo& info) {
  if (hits_of(words[words.size - 1]) >> (info.elements % word_elements) != 0) {
    reject("has tail bits set, past its length ", info.elements);
  }
  for (std::int64_t at = header_words; at < words.size; ++at) {
    const Word word = words[at];
    info.entries += std::popcount(hits_of(word));
    info.negative += std::popcount(highs_of(word) & lows_of(word));
    info.half_steps += std::popcount(highs_of(word) & ~lows_of(word));
  }
}

}  // namespace

MessageInfo inspect_message(ConstView message, std::optional<std::int64_t> elements) {
  const Words words = words_of(message);
  const Header header{words[0], words[1], words[2], words[3]};
  check_header(header, words.size, elements.value_or(header.elements));
  MessageInfo info{.format = static_cast<Format>(header.format),
                   .elements = header.elements,
                   .threshold = header.threshold(),
                   .words = words.size};
  if (header.is_bitmap()) {
    inspect_bitmap(words, info);
  } else {
    inspect_list(words, info);
  }
  return info;
}

}  // namespace gradwire::nd4j
