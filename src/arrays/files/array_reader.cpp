#include <algorithm>
#include <cstring>

#include "arrays/convert.hpp"
#include "arrays/files/headers.hpp"
#include "memory/file.hpp"

namespace gradwire {
namespace array_file {
namespace {

std::span<std::byte> bytes_of(View view) { return {static_cast<std::byte*>(view.data), view.bytes()}; }

Layout parse_header(std::string_view start, std::int64_t file_bytes, const ArrayReadOptions& options) {
  if (is_npy(start)) return parse_npy_header(start, options);
  if (is_nd4j(start)) return parse_nd4j_header(start, file_bytes);
  if (start.empty()) reject("the file is empty");
  if (const std::string_view writer = nd4j_data_set_writer(start); !writer.empty()) {
    reject("it was written by ND4J's ", writer,
           ", which puts features and labels in one file; save the one array with Nd4j.saveBinary");
  }
  if (start.starts_with("PK")) {
    reject(
        "it is a zip archive, as .npz, .pt and DL4J's model files are; use numpy.save, or unzip the array");
  }
  reject("it is neither a .npy file nor an ND4J stream: it starts with ", quote(start));
}

/// Blames a file whose data is not as long as its header says. `rest` starts where the data should end.
[[noreturn]] void reject_length(const Layout& layout, std::int64_t wanted, std::int64_t found,
                                std::string_view rest) {
  if (layout.format == ArrayFormat::nd4j32 && is_nd4j(rest)) {
    reject(
        "it holds more than one array, as when an old ND4J's DataSet.save puts features and labels in one ",
        "file; save the one array with Nd4j.saveBinary");
  }
  reject(found < wanted ? "it is truncated" : "it holds more than one array, or is damaged", ": shape ",
         format_tuple(layout.shape), " of ", name_of(layout.dtype), " needs ", wanted,
         " bytes of data, and it has ", found);
}

/// The bytes from `offset` on that a header can take. There are none past the file's end.
std::string header_at(const InputFile& file, std::int64_t offset) {
  std::string bytes(
      static_cast<std::size_t>(std::clamp<std::int64_t>(file.bytes() - offset, 0, max_header_bytes)), '\0');
  file.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

Layout read_layout(const InputFile& file, const ArrayReadOptions& options) {
  const std::string start = header_at(file, 0);
  try {
    Layout layout = parse_header(start, file.bytes(), options);
    const std::int64_t wanted = layout.elements * static_cast<std::int64_t>(size_of(layout.dtype));
    const std::int64_t found = file.bytes() - layout.data_offset;
    if (found != wanted) reject_length(layout, wanted, found, header_at(file, layout.data_offset + wanted));
    if (options.as_bfloat16) {
      if (layout.dtype != DType::uint16 && layout.dtype != DType::int16 && layout.dtype != DType::bfloat16) {
        reject("it holds ", name_of(layout.dtype),
               ", and only uint16, int16 or 'V2' can be read as bfloat16");
      }
      layout.dtype = DType::bfloat16;
    }
    // A dimension of 1 is never stepped along, so its stride must not decide the order, nor overflow.
    const Shape in_c_order = c_strides(layout.shape);
    for (std::size_t axis = 0; axis < layout.shape.size(); ++axis) {
      if (layout.shape[axis] == 1) layout.strides[axis] = in_c_order[axis];
    }
    return layout;
  } catch (const Error& error) {
    fail(error.code(), "cannot read '", file.path().string(), "': ", error.what());
  }
}

/// The index along each axis of the element that comes `flat`-th in C order.
Shape unravel(std::int64_t flat, const Shape& shape) {
  Shape index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = flat % shape[axis];
    flat /= shape[axis];
  }
  return index;
}

/// Fills `target` from a file's whole data, starting at the element that comes `offset`-th in C order.
void gather_in_c_order(const std::byte* data, const Layout& layout, std::int64_t offset, View target) {
  const Shape& shape = layout.shape;
  const Shape& strides = layout.strides;
  const std::size_t width = size_of(target.dtype);
  Shape index = unravel(offset, shape);
  std::int64_t position = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) position += index[axis] * strides[axis];
  const std::span<std::byte> bytes = bytes_of(target);
  for (std::size_t at = 0; at < bytes.size(); at += width) {
    std::memcpy(&bytes[at], data + (static_cast<std::size_t>(position) * width), width);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      position += strides[axis];
      if (++index[axis] < shape[axis]) break;
      position -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
}

/// A view of `size` elements in host memory, for which `buffer` grows or changes its type if it must.
View scratch(Buffer& buffer, DType dtype, std::int64_t size) {
  if (buffer.size() < size || buffer.view().dtype != dtype) buffer = Buffer(Device::cpu(), dtype, size);
  return buffer.view().slice(0, size);
}

}  // namespace
}  // namespace array_file

struct ArrayReader::Impl {
  Impl(const std::filesystem::path& path, const ArrayReadOptions& options)
      : file(path),
        layout(array_file::read_layout(file, options)),
        in_c_order(layout.strides == array_file::c_strides(layout.shape)) {}

  /// `target` is on the CPU, and has the file's type.
  View fetch(std::int64_t offset, View target) {
    const std::span<std::byte> bytes = array_file::bytes_of(target);
    if (in_c_order) {
      file.read(layout.data_offset + (offset * static_cast<std::int64_t>(size_of(layout.dtype))), bytes);
    } else {
      if (whole.size() == 0) {
        Buffer loaded(Device::cpu(), layout.dtype, layout.elements);
        file.read(layout.data_offset, array_file::bytes_of(loaded.view()));
        whole = std::move(loaded);
      }
      array_file::gather_in_c_order(array_file::bytes_of(whole.view()).data(), layout, offset, target);
    }
    if (layout.swap_bytes) array_file::swap_bytes(target);
    if (layout.dtype == DType::boolean) {
      for (std::byte& byte : bytes) byte = std::min(byte, std::byte{1});
    }
    return target;
  }

  View fetch_chunk(std::int64_t offset, std::int64_t count) {
    return fetch(offset, array_file::scratch(stored, layout.dtype, count));
  }

  void check_fit(std::int64_t offset, std::int64_t count, DType dtype) {
    const View values = fetch_chunk(offset, count);
    if (const std::int64_t i = first_misfit(values, dtype, nullptr); i < count) {
      fail(ErrorCode::invalid_argument, "cannot read '", file.path().string(), "': the value ",
           text_of_element(values, i), " at index ",
           array_file::format_tuple(array_file::unravel(offset + i, layout.shape)), " does not fit ",
           name_of(dtype));
    }
  }

  void read_chunk(std::int64_t offset, View target, Stream stream) {
    const View on_host =
        target.device.is_cuda() ? array_file::scratch(outgoing, target.dtype, target.size) : target;
    if (target.dtype == layout.dtype) {
      fetch(offset, on_host);
    } else {
      convert(fetch_chunk(offset, target.size), on_host, nullptr);
    }
    if (!target.device.is_cuda()) return;
    copy(on_host, target, stream);
    synchronize(target.device, stream);
  }

  InputFile file;
  array_file::Layout layout;
  bool in_c_order;
  Buffer whole;     ///< The data of a file that is not in C order.
  Buffer stored;    ///< Elements of the file's type on their way to another.
  Buffer outgoing;  ///< Elements on their way to a GPU.
};

ArrayReader::ArrayReader(const std::filesystem::path& path) : ArrayReader(path, {}) {}
ArrayReader::ArrayReader(const std::filesystem::path& path, const ArrayReadOptions& options)
    : impl_(std::make_unique<Impl>(path, options)) {}
ArrayReader::ArrayReader(ArrayReader&&) noexcept = default;
ArrayReader& ArrayReader::operator=(ArrayReader&&) noexcept = default;
ArrayReader::~ArrayReader() = default;

ArrayFormat ArrayReader::format() const { return impl_->layout.format; }
const std::vector<std::int64_t>& ArrayReader::shape() const { return impl_->layout.shape; }
std::int64_t ArrayReader::size() const { return impl_->layout.elements; }
DType ArrayReader::dtype() const { return impl_->layout.dtype; }

void ArrayReader::read(std::int64_t offset, View target, Stream stream) {
  constexpr std::int64_t chunk = array_file::chunk_elements;
  detail::check_range(offset, target.size, size());
  if (!always_fits(dtype(), target.dtype)) {
    for (std::int64_t done = 0; done < target.size; done += chunk) {
      impl_->check_fit(offset + done, std::min(chunk, target.size - done), target.dtype);
    }
  }
  for (std::int64_t done = 0; done < target.size; done += chunk) {
    impl_->read_chunk(offset + done, target.slice(done, std::min(chunk, target.size - done)), stream);
  }
}

Array load(const std::filesystem::path& path, Device device) {
  ArrayReader reader(path);
  Buffer data(device, reader.dtype(), reader.size());
  const OwnedStream stream(device);
  reader.read(0, data.view(), stream.get());
  return {std::move(data), reader.shape()};
}

}  // namespace gradwire
