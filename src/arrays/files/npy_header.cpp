#include "arrays/files/headers.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <optional>
#include <utility>

namespace gradwire::array_file {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr char native_order = std::endian::native == std::endian::little ? '<' : '>';
constexpr char foreign_order = native_order == '<' ? '>' : '<';

struct TypeCode {
  std::string_view code;
  DType dtype;
};

constexpr auto type_codes = std::to_array<TypeCode>({{"f2", DType::float16},
                                                     {"f4", DType::float32},
                                                     {"f8", DType::float64},
                                                     {"i1", DType::int8},
                                                     {"i2", DType::int16},
                                                     {"i4", DType::int32},
                                                     {"i8", DType::int64},
                                                     {"u1", DType::uint8},
                                                     {"u2", DType::uint16},
                                                     {"u4", DType::uint32},
                                                     {"u8", DType::uint64},
                                                     {"b1", DType::boolean},
                                                     {"c8", DType::complex64},
                                                     {"c16", DType::complex128}});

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

  Shape shape() {
    Shape values;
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
    case 'f':
    case 'c':
      return "numbers in extended precision";
    case 'm':
    case 'M':
      return "times";
    case 'O':
      return "pickled Python objects";
    case 'S':
    case 'U':
      return "strings";
    case 'V':
      return "raw bytes";
    default:
      return "elements";
  }
}

DType element_type(std::string_view descr, const ArrayReadOptions& options) {
  const bool has_order = descr.find_first_of("<>=|") == 0;
  const std::string_view code = descr.substr(has_order ? 1 : 0);
  if (code == "V2") {
    if (options.as_bfloat16) return DType::bfloat16;
    reject("it holds raw bytes of dtype ", quote(descr),
           ". If they are bfloat16, which NumPy saves so, give --as-bfloat16, or as_bfloat16 in C++");
  }
  const auto* found = std::ranges::find(type_codes, code, &TypeCode::code);
  if (found == type_codes.end()) {
    reject("it holds ", kind_of(code), " of dtype ", quote(descr), ", for which gradwire has no type");
  }
  return found->dtype;
}

Layout parse_dictionary(std::string_view text, const ArrayReadOptions& options) {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
  Tokens tokens(text);
  tokens.expect("{");
  tokens.items("}", [&] {
    const std::string_view key = tokens.string();
    tokens.expect(":");
    if (key == "descr" && !descr) {
      if (tokens.accept("[")) reject("it holds records of a structured dtype, not plain numbers");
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

  const std::int64_t elements = count_elements(*shape);
  if (elements < 0) reject("the shape ", format_tuple(*shape), " is too large");
  return {.dtype = element_type(*descr, options),
          .swap_bytes = descr->starts_with(foreign_order),
          .shape = *shape,
          .strides = *fortran_order ? fortran_strides(*shape) : c_strides(*shape),
          .elements = elements};
}

}  // namespace

bool is_npy(std::string_view start) { return start.starts_with(magic); }

Layout parse_npy_header(std::string_view start, const ArrayReadOptions& options) {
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

  Layout layout = parse_dictionary(start.substr(text_offset, length), options);
  layout.data_offset = static_cast<std::int64_t>(end);
  return layout;
}

std::string format_npy_header(const Shape& shape, DType dtype) {
  const auto* type = std::ranges::find(type_codes, dtype, &TypeCode::dtype);
  if (type == type_codes.end()) {
    fail(ErrorCode::invalid_argument, ".npy has no ", name_of(dtype),
         "; convert it to float32, which is exact, or write an ND4J stream");
  }
  constexpr std::size_t data_alignment = 64;
  constexpr std::size_t text_offset = magic.size() + 4;
  std::string text = concat("{'descr': '", size_of(dtype) == 1 ? '|' : native_order, type->code,
                            "', 'fortran_order': False, 'shape': ", format_tuple(shape), ", }");
  text.append(data_alignment - 1 - ((text_offset + text.size()) % data_alignment), ' ').push_back('\n');
  return concat(magic, '\1', '\0', static_cast<char>(text.size() & 0xFFU),
                static_cast<char>(text.size() >> 8), text);
}

}  // namespace gradwire::array_file
