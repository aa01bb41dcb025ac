#include "memory/files/npy_header.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <optional>
#include <utility>

#include "core/fail.hpp"

namespace gradwire::npy {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr std::size_t max_dimensions = 64;
constexpr std::int64_t max_elements = std::int64_t{1} << 59;
constexpr char native_order = std::endian::native == std::endian::little ? '<' : '>';
constexpr char foreign_order = native_order == '<' ? '>' : '<';

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  fail(ErrorCode::bad_message, parts...);
}

/// A short, printable quotation of bytes from a file.
std::string quote(std::string_view bytes) {
  std::string text(bytes.substr(0, 24));
  std::ranges::replace_if(text, [](char byte) { return byte < ' ' || byte > '~'; }, '?');
  return concat('\'', text, '\'');
}

/// The tokens of the few Python literals that a header holds.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) {}

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) unexpected(quote(token));
  }

  void expect_end() {
    skip_space();
    if (!rest_.empty()) unexpected("its end");
  }

  /// Calls `item` for each of the comma-separated items up to `close`.
  template <class Item>
  void items(std::string_view close, Item item) {
    while (!accept(close)) {
      item();
      if (accept(",")) continue;
      expect(close);
      break;
    }
  }

  std::string_view string() {
    const bool single = accept("'");
    if (!single && !accept("\"")) unexpected("a string");
    const std::size_t length = rest_.find(single ? '\'' : '"');
    if (length == std::string_view::npos) unexpected("a closing quote");
    return std::exchange(rest_, rest_.substr(length + 1)).substr(0, length);
  }

  bool boolean() {
    if (accept("True")) return true;
    if (!accept("False")) unexpected("True or False");
    return false;
  }

  std::vector<std::int64_t> shape() {
    std::vector<std::int64_t> values;
    expect("(");
    items(")", [&] {
      if (values.size() == max_dimensions) reject("the array has more than ", max_dimensions, " dimensions");
      values.push_back(dimension());
    });
    return values;
  }

 private:
  std::int64_t dimension() {
    std::int64_t value = 0;
    const auto parsed = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (parsed.ec != std::errc{} || value < 0) unexpected("a dimension from 0 to 2^63 - 1");
    rest_.remove_prefix(static_cast<std::size_t>(parsed.ptr - rest_.data()));
    accept("L");  // Python 2 marks long integers.
    return value;
  }

  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    reject("the header is damaged: expected ", wanted, ", found ", rest_.empty() ? "its end" : quote(rest_));
  }

  std::string_view rest_;
};

std::string_view kind_of(std::string_view type) {
  switch (type.empty() ? '\0' : type.front()) {
    case 'b':
      return "booleans";
    case 'i':
    case 'u':
      return "integers";
    case 'c':
      return "complex numbers";
    case 'O':
      return "pickled Python objects";
    case 'S':
    case 'U':
      return "strings";
    case 'V':
      return "raw bytes (as bfloat16 is saved)";
    default:
      return "elements";
  }
}

void set_element_type(Header& header, std::string_view descr) {
  const bool has_order = descr.find_first_of("<>=|") == 0;
  const std::string_view type = descr.substr(has_order ? 1 : 0);
  header.swap_bytes = descr.starts_with(foreign_order);
  if (type == "f2") {
    header.dtype = DType::float16;
  } else if (type == "f4") {
    header.dtype = DType::float32;
  } else if (type == "f8") {
    header.dtype = DType::float64;
  } else {
    reject("it holds ", kind_of(type), " of dtype ", quote(descr), ", not float16, float32 or float64");
  }
}

Header parse_dictionary(std::string_view text) {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<std::int64_t>> shape;
  Tokens tokens(text);
  tokens.expect("{");
  tokens.items("}", [&] {
    const std::string_view key = tokens.string();
    tokens.expect(":");
    if (key == "descr" && !descr) {
      if (tokens.accept("["))
        reject("it holds records of a structured dtype, not float16, float32 or float64");
      descr = tokens.string();
    } else if (key == "fortran_order" && !fortran_order) {
      fortran_order = tokens.boolean();
    } else if (key == "shape" && !shape) {
      shape = tokens.shape();
    } else {
      reject("the header has an unknown or repeated key ", quote(key));
    }
  });
  tokens.expect_end();
  if (!descr) reject("the header lacks the key 'descr'");
  if (!fortran_order) reject("the header lacks the key 'fortran_order'");
  if (!shape) reject("the header lacks the key 'shape'");

  Header header{.fortran_order = *fortran_order, .shape = *shape, .elements = count_elements(*shape)};
  if (header.elements < 0) reject("the shape ", format_tuple(header.shape), " is too large");
  set_element_type(header, *descr);
  return header;
}

}  // namespace

Header parse_header(std::string_view start) {
  if (start.empty()) reject("the file is empty");
  if (start.starts_with("PK")) reject("it is a zip archive, as .npz and .pt files are; use numpy.save");
  if (!start.starts_with(magic)) reject("it is not a .npy file: it starts with ", quote(start));
  const auto byte_at = [&](std::size_t index) -> std::size_t {
    if (index >= start.size()) reject("the file ends inside its header");
    return static_cast<unsigned char>(start[index]);
  };
  const std::size_t major = byte_at(magic.size());
  const std::size_t minor = byte_at(magic.size() + 1);
  if (major < 1 || major > 3 || minor != 0) {
    reject("its .npy version is ", major, ".", minor, ", not 1.0, 2.0 or 3.0");
  }
  const std::size_t length_offset = magic.size() + 2;
  const std::size_t text_offset = length_offset + (major == 1 ? 2 : 4);
  std::size_t length = 0;
  for (std::size_t index = text_offset; index > length_offset; --index)
    length = length << 8 | byte_at(index - 1);
  const std::size_t end = text_offset + length;
  if (std::cmp_greater(end, max_header_bytes)) {
    reject("its header has ", end, " bytes, and the limit is ", max_header_bytes);
  }
  if (end > start.size()) reject("the file ends inside its header");

  Header header = parse_dictionary(start.substr(text_offset, length));
  header.data_offset = static_cast<std::int64_t>(end);
  return header;
}

std::string format_header(std::span<const std::int64_t> shape, DType dtype) {
  constexpr std::size_t data_alignment = 64;
  constexpr std::size_t text_offset = magic.size() + 4;
  std::string text = concat("{'descr': '", native_order, 'f', size_of(dtype),
                            "', 'fortran_order': False, 'shape': ", format_tuple(shape), ", }");
  text.append(data_alignment - 1 - ((text_offset + text.size()) % data_alignment), ' ').push_back('\n');
  return concat(magic, '\1', '\0', static_cast<char>(text.size() & 0xFFU),
                static_cast<char>(text.size() >> 8), text);
}

std::int64_t count_elements(std::span<const std::int64_t> shape) {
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

std::string format_tuple(std::span<const std::int64_t> values) {
  std::string text;
  for (const std::int64_t value : values) text += concat(text.empty() ? "" : ", ", value);
  return concat('(', text, values.size() == 1 ? ",)" : ")");
}

}  // namespace gradwire::npy
