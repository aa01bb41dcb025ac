#include "arrays/files/layout.hpp"

#include <algorithm>
#include <cstring>

namespace gradwire {

std::string_view name_of(ArrayFormat format) {
  static constexpr std::array<std::string_view, 5> names{"npy", "nd4j", "nd4j-buffer", "nd4j32",
                                                         "nd4j32-buffer"};
  const auto index = static_cast<std::size_t>(format);
  if (index >= names.size()) fail(ErrorCode::invalid_argument, "unknown array format ", index);
  return names[index];
}

ArrayFormat format_for(const std::filesystem::path& path) {
  std::string name = path.filename().string();
  for (char& letter : name)
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  if (name.ends_with(".npy")) return ArrayFormat::npy;
  if (name.ends_with(".bin") || name.ends_with(".nd4j")) return ArrayFormat::nd4j;
  fail(ErrorCode::invalid_argument, "cannot write '", path.string(),
       "': its name tells no format. End it in .npy for NumPy, or in .bin or .nd4j for an ND4J stream");
}

namespace array_file {
namespace {

constexpr std::int64_t max_elements = std::int64_t{1} << 58;

template <class Word>
void swap_words(View view, Word (*swapped)(Word)) {
  auto* bytes = static_cast<std::byte*>(view.data);
  for (std::size_t at = 0, end = view.bytes(); at < end; at += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, bytes + at, sizeof word);
    word = swapped(word);
    std::memcpy(bytes + at, &word, sizeof word);
  }
}

}  // namespace

std::int64_t count_elements(const Shape& shape) {
  if (shape.size() > max_dimensions) return -1;
  std::int64_t product = 1;
  bool empty = false;
  for (const std::int64_t dimension : shape) {
    if (dimension < 0 || dimension > max_elements / product) return -1;
    empty = empty || dimension == 0;
    product *= std::max<std::int64_t>(dimension, 1);
  }
  return empty ? 0 : product;
}

Shape fortran_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = 1; axis < shape.size(); ++axis) {
    strides[axis] = strides[axis - 1] * std::max<std::int64_t>(shape[axis - 1], 1);
  }
  return strides;
}

Shape c_strides(const Shape& shape) {
  const Shape reversed = fortran_strides({shape.rbegin(), shape.rend()});
  return {reversed.rbegin(), reversed.rend()};
}

std::string format_tuple(const Shape& values) {
  std::string text;
  for (const std::int64_t value : values) text += concat(text.empty() ? "" : ", ", value);
  return concat('(', text, values.size() == 1 ? ",)" : ")");
}

std::string quote(std::string_view bytes) {
  std::string text(bytes.substr(0, 24));
  std::ranges::replace_if(text, [](char byte) { return byte < ' ' || byte > '~'; }, '?');
  return concat('\'', text, '\'');
}

void swap_bytes(View view) {
  const std::size_t width = size_of(view.dtype) / (is_complex_type(view.dtype) ? 2 : 1);
  if (width == 2) swap_words<std::uint16_t>(view, [](std::uint16_t word) { return __builtin_bswap16(word); });
  if (width == 4) swap_words<std::uint32_t>(view, [](std::uint32_t word) { return __builtin_bswap32(word); });
  if (width == 8) swap_words<std::uint64_t>(view, [](std::uint64_t word) { return __builtin_bswap64(word); });
}

}  // namespace array_file
}  // namespace gradwire
