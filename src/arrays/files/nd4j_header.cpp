#include "arrays/files/headers.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

namespace gradwire::array_file {
namespace {

/// The mode tells the generation of a record, and with it the width of its count.
struct Mode {
  std::string_view name;
  std::size_t count_bytes;
};

constexpr Mode current_mode{"MIXED_DATA_TYPES", 8};
constexpr Mode old_mode{"JAVACPP", 4};
constexpr std::array modes{current_mode, Mode{"LONG_SHAPE", 8}, old_mode, Mode{"DIRECT", 4}, Mode{"HEAP", 4}};

// The flags of a shape record.
constexpr std::int64_t sparse_flag = 1 << 1;
constexpr std::int64_t empty_flag = 1 << 3;
constexpr std::int64_t unsigned_flag = 1 << 23;
constexpr std::int64_t type_flags = ((1 << 21) - (1 << 11)) | unsigned_flag;

constexpr std::size_t max_nd4j_dimensions = 32;

struct Type {
  std::string_view name;
  DType dtype;
  std::int64_t flags;
  bool in_old_versions = false;
};

constexpr auto types = std::to_array<Type>({
    {"BFLOAT16", DType::bfloat16, 1 << 11},
    {"HALF", DType::float16, 1 << 12, true},
    {"FLOAT", DType::float32, 1 << 13, true},
    {"DOUBLE", DType::float64, 1 << 14, true},
    {"BYTE", DType::int8, 1 << 15},
    {"SHORT", DType::int16, 1 << 16},
    {"INT", DType::int32, 1 << 17, true},
    {"LONG", DType::int64, 1 << 18},
    {"BOOL", DType::boolean, 1 << 19},
    {"UBYTE", DType::uint8, 1 << 15 | unsigned_flag},
    {"UINT16", DType::uint16, 1 << 16 | unsigned_flag},
    {"UINT32", DType::uint32, 1 << 17 | unsigned_flag},
    {"UINT64", DType::uint64, 1 << 18 | unsigned_flag},
});

std::string integer_field(std::int64_t value, std::size_t bytes) {
  std::string field;
  while (bytes-- > 0) field.push_back(static_cast<char>(value >> (8 * bytes)));
  return field;
}

std::string text_field(std::string_view text) { return integer_field(std::ssize(text), 2).append(text); }

std::string record_head(const Mode& mode, std::int64_t count, std::string_view type) {
  return text_field(mode.name) + integer_field(count, mode.count_bytes) + text_field(type);
}

/// Takes the fields from the start of a file, one after the other.
class Fields {
 public:
  explicit Fields(std::string_view start) : start_(start) {}

  [[nodiscard]] std::int64_t offset() const { return static_cast<std::int64_t>(offset_); }

  std::int64_t integer(std::size_t bytes) {
    const std::string_view field = take(bytes);
    std::uint64_t bits = (field.front() & 0x80) != 0 ? ~std::uint64_t{0} : 0;
    for (const char byte : field) bits = bits << 8 | static_cast<unsigned char>(byte);
    return static_cast<std::int64_t>(bits);
  }

  std::string_view text() { return take(static_cast<std::uint16_t>(integer(2))); }

 private:
  std::string_view take(std::size_t bytes) {
    if (bytes > start_.size() - offset_) reject("the file ends inside its header");
    return start_.substr(std::exchange(offset_, offset_ + bytes), bytes);
  }

  std::string_view start_;
  std::size_t offset_ = 0;
};

struct Record {
  bool is_old = false;
  std::int64_t count = 0;
  Type type;
  std::int64_t data_offset = 0;
};

Record read_record_head(Fields& fields) {
  const std::string_view mode_name = fields.text();
  const auto* mode = std::ranges::find(modes, mode_name, &Mode::name);
  if (mode == modes.end()) reject("a record has the unknown allocation mode ", quote(mode_name));
  const std::int64_t count = fields.integer(mode->count_bytes);
  const std::string_view name = fields.text();
  if (name == "COMPRESSED") reject("it holds a COMPRESSED buffer; decompress it in ND4J before saving");
  if (name == "UTF8") reject("it holds UTF8 strings, for which gradwire has no type");
  const auto* type = std::ranges::find(types, name, &Type::name);
  if (type == types.end()) reject("a record has the unknown element type ", quote(name));
  if (count_elements({count}) < 0) reject("a record has the impossible length ", count);
  return {mode->count_bytes == old_mode.count_bytes, count, *type, fields.offset()};
}

/// The values of a shape record: rank, sizes, strides, flags, element-wise stride and order. Empty if the
/// record is not of that form.
Shape read_shape_values(const Record& record, Fields& fields, std::int64_t file_bytes) {
  const std::size_t width = size_of(record.type.dtype);
  if ((record.type.dtype != DType::int32 && record.type.dtype != DType::int64) || record.count < 4 ||
      std::cmp_greater(record.count, (2 * max_dimensions) + 4) || record.count % 2 != 0 ||
      record.count * static_cast<std::int64_t>(width) > file_bytes - record.data_offset) {
    return {};
  }
  Shape values(static_cast<std::size_t>(record.count));
  for (std::int64_t& value : values) value = fields.integer(width);
  // The latest versions leave room for one dimension in a scalar's record.
  const bool fits_rank =
      values.front() == (record.count - 4) / 2 || (values.front() == 0 && record.count == 6);
  return fits_rank && (values.back() == 'c' || values.back() == 'f') ? values : Shape{};
}

/// Whether the strides reach each element once. ND4J stores any stride for a dimension of 1.
bool is_dense(const Shape& shape, const Shape& strides) {
  const std::int64_t elements = count_elements(shape);
  for (std::int64_t reached = 1; reached < elements;) {
    std::size_t axis = 0;
    while (axis < shape.size() && (shape[axis] == 1 || strides[axis] != reached)) ++axis;
    if (axis == shape.size()) return false;
    reached *= shape[axis];
  }
  return true;
}

/// Like ND4J, the reader goes by the strides and not by the order: an array permuted in place is saved as it
/// lies.
void check_shape_covers_data(const Layout& layout) {
  if (count_elements(layout.shape) != layout.elements) {
    reject("the shape ", format_tuple(layout.shape), " does not fit the data's length of ", layout.elements);
  }
  if (!is_dense(layout.shape, layout.strides)) {
    reject("the strides ", format_tuple(layout.strides), " are not those of a contiguous array of shape ",
           format_tuple(layout.shape));
  }
}

void apply_shape(const Shape& values, const Record& data, Layout& layout) {
  const auto sizes = values.begin() + 1;
  const std::int64_t rank = values.front();
  const std::int64_t flags = values[values.size() - 3];
  layout.shape.assign(sizes, sizes + rank);
  layout.strides.assign(sizes + rank, sizes + (2 * rank));
  if (rank == 0 && (flags & empty_flag) != 0) layout.shape = layout.strides = {0};

  if ((flags & sparse_flag) != 0) reject("it holds a sparse array");
  if ((flags & type_flags) != 0 && (flags & type_flags) != data.type.flags) {
    reject("the shape record's flags, ", flags, ", name another type than the data's ", data.type.name);
  }
  check_shape_covers_data(layout);
}

bool starts_with_record(std::string_view start) {
  return std::ranges::any_of(modes,
                             [&](const Mode& mode) { return start.starts_with(text_field(mode.name)); });
}

/// The plain header has no magic, so the type's name after the sizes and strides identifies it.
bool starts_with_plain_header(std::string_view start) {
  if (start.size() < 4) return false;
  const auto rank = static_cast<std::size_t>(Fields(start).integer(4));
  if (rank > max_dimensions) return false;
  const std::string_view rest = start.substr(std::min(start.size(), 4 + (8 * rank)));
  return rest.starts_with(text_field("float")) || rest.starts_with(text_field("double"));
}

Layout parse_plain_header(std::string_view start) {
  Fields fields(start);
  Layout layout{.format = ArrayFormat::nd4j32, .swap_bytes = std::endian::native != std::endian::big};
  layout.shape = layout.strides = Shape(static_cast<std::size_t>(fields.integer(4)));
  for (std::int64_t& size : layout.shape) size = fields.integer(4);
  for (std::int64_t& stride : layout.strides) stride = fields.integer(4);
  layout.dtype = fields.text() == "float" ? DType::float32 : DType::float64;
  const std::string_view kind = fields.text();
  if (kind == "complex")
    reject("it holds a complex array of Nd4j.writeComplex; save its real and imaginary parts");
  if (kind != "real") reject("the header is damaged: expected 'real', found ", quote(kind));
  layout.elements = count_elements(layout.shape);
  if (layout.elements < 0) reject("the shape ", format_tuple(layout.shape), " is impossible");

  if (starts_with_record(start.substr(static_cast<std::size_t>(fields.offset())))) {
    // The header names the writing program's default type, and the record that of this array.
    const Record data = read_record_head(fields);
    layout.dtype = data.type.dtype;
    layout.elements = data.count;
  }
  layout.data_offset = fields.offset();
  check_shape_covers_data(layout);
  return layout;
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(ErrorCode::invalid_argument, parts...);
}

void check_old_limits(const Shape& shape, const Type& type) {
  if (!type.in_old_versions) {
    refuse("the 32-bit streams hold float16, float32, float64 or int32, not ", name_of(type.dtype));
  }
  // This bounds the strides and sizes of an empty array too.
  const std::int64_t extent = shape.empty() ? 1 : c_strides(shape)[0] * std::max<std::int64_t>(shape[0], 1);
  if (extent > std::numeric_limits<std::int32_t>::max()) {
    refuse("the 32-bit streams hold up to 2^31 - 1 elements, not shape ", format_tuple(shape));
  }
}

std::string shape_record(const Shape& shape, std::int64_t flags, const Mode& mode) {
  if (shape.size() > max_nd4j_dimensions) {
    refuse("ND4J takes up to ", max_nd4j_dimensions, " dimensions, not ", shape.size());
  }
  const std::size_t width = mode.count_bytes;
  std::string record = record_head(mode, (2 * std::ssize(shape)) + 4, width == 8 ? "LONG" : "INT");
  for (const Shape& part : {Shape{std::ssize(shape)}, shape, c_strides(shape), Shape{flags, 1, 'c'}}) {
    for (const std::int64_t value : part) record += integer_field(value, width);
  }
  return record;
}

}  // namespace

bool is_nd4j(std::string_view start) { return starts_with_record(start) || starts_with_plain_header(start); }

std::string_view nd4j_data_set_writer(std::string_view start) {
  // Before their arrays, the first writes a byte of flags, and the second four counts as int32.
  if (start.size() > 1 && starts_with_record(start.substr(1))) return "DataSet.save";
  if (start.size() > 16 && starts_with_record(start.substr(16))) return "MultiDataSet.save";
  return {};
}

Layout parse_nd4j_header(std::string_view start, std::int64_t file_bytes) {
  if (!starts_with_record(start)) return parse_plain_header(start);
  Fields fields(start);
  Record data = read_record_head(fields);
  const Shape shape_values = read_shape_values(data, fields, file_bytes);
  const bool is_array = !shape_values.empty();
  if (is_array) {
    // Such a file is also a valid buffer of integers, but far more likely an array that has lost its data.
    if (fields.offset() == file_bytes) reject("it is truncated: it has a shape record and no data");
    data = read_record_head(fields);
  }
  Layout layout{.format = data.is_old ? ArrayFormat::nd4j32_buffer : ArrayFormat::nd4j_buffer,
                .dtype = data.type.dtype,
                .swap_bytes = std::endian::native != std::endian::big,
                .shape = {data.count},
                .strides = {1},
                .elements = data.count,
                .data_offset = data.data_offset};
  if (is_array) {
    layout.format = data.is_old ? ArrayFormat::nd4j32 : ArrayFormat::nd4j;
    apply_shape(shape_values, data, layout);
  }
  return layout;
}

std::string format_nd4j_header(const Shape& shape, DType dtype, ArrayFormat format) {
  const auto* type = std::ranges::find(types, dtype, &Type::dtype);
  if (type == types.end()) refuse("ND4J has no ", name_of(dtype), "; write a .npy file");
  const bool is_old = format == ArrayFormat::nd4j32 || format == ArrayFormat::nd4j32_buffer;
  if (is_old) check_old_limits(shape, *type);

  const Mode& mode = is_old ? old_mode : current_mode;
  const std::int64_t elements = count_elements(shape);
  std::string head = record_head(mode, elements, type->name);
  if (format == ArrayFormat::nd4j_buffer || format == ArrayFormat::nd4j32_buffer) return head;
  // Old versions keep an offset in the place of the flags.
  const std::int64_t flags = is_old ? 0 : type->flags | (elements == 0 ? empty_flag : 0);
  return shape_record(shape, flags, mode) + head;
}

}  // namespace gradwire::array_file
