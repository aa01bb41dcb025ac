#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/fail.hpp"
#include "core/floats.hpp"
#include "gradwire/buffer.hpp"
#include "gradwire/file.hpp"
#include "gradwire/npy.hpp"
#include "memory/files/npy_header.hpp"

namespace gradwire {
namespace {

/// Elements converted at a time.
constexpr std::int64_t chunk_elements = 1 << 15;

std::span<std::byte> bytes_of(View view) { return {static_cast<std::byte*>(view.data), view.bytes()}; }

npy::Header read_header(const InputFile& file) {
  std::string start(static_cast<std::size_t>(std::min(file.bytes(), npy::max_header_bytes)), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  try {
    npy::Header header = npy::parse_header(start);
    const std::int64_t wanted = header.elements * static_cast<std::int64_t>(size_of(header.dtype));
    const std::int64_t found = file.bytes() - header.data_offset;
    if (found != wanted) {
      fail(ErrorCode::bad_message,
           found < wanted ? "it is truncated" : "it holds more than one array, or is damaged", ": shape ",
           npy::format_tuple(header.shape), " of ", name_of(header.dtype), " needs ", wanted,
           " bytes of data, and it has ", found);
    }
    return header;
  } catch (const Error& error) {
    fail(error.code(), "cannot read '", file.path().string(), "': ", error.what());
  }
}

/// The index along each axis of the element that comes `flat`-th in C order.
std::vector<std::int64_t> unravel(std::int64_t flat, std::span<const std::int64_t> shape) {
  std::vector<std::int64_t> index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = flat % shape[axis];
    flat /= shape[axis];
  }
  return index;
}

/// Fills `target` from an array in Fortran order, starting at the element that comes `offset`-th in C order.
void gather_in_c_order(const std::byte* array, std::span<const std::int64_t> shape, std::int64_t offset,
                       View target) {
  const std::size_t width = size_of(target.dtype);
  std::vector<std::int64_t> index = unravel(offset, shape);
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t position = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    strides[axis] = axis == 0 ? static_cast<std::int64_t>(width) : strides[axis - 1] * shape[axis - 1];
    position += index[axis] * strides[axis];
  }
  const std::span<std::byte> bytes = bytes_of(target);
  for (std::size_t at = 0; at < bytes.size(); at += width) {
    std::memcpy(&bytes[at], array + position, width);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      position += strides[axis];
      if (++index[axis] < shape[axis]) break;
      position -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
}

void swap_bytes(View view) {
  const std::size_t width = size_of(view.dtype);
  const std::span<std::byte> bytes = bytes_of(view);
  for (std::size_t at = 0; at < bytes.size(); at += width) std::ranges::reverse(bytes.subspan(at, width));
}

template <class From, class To>
void widen_all(View from, To* to) {
  const From* values = from.as<From>();
  std::transform(values, values + from.size, to, [](From value) { return To{widen(value)}; });
}

}  // namespace

struct NpyReader::Impl {
  explicit Impl(const std::filesystem::path& path) : file(path), header(read_header(file)) {}

  /// `target` has the file's type.
  void fetch(std::int64_t offset, View target) {
    const auto long_axes = std::ranges::count_if(header.shape, [](std::int64_t size) { return size > 1; });
    if (header.fortran_order && long_axes > 1) {
      if (whole.size() == 0) {
        Buffer loaded(Device::cpu(), header.dtype, header.elements);
        file.read(header.data_offset, bytes_of(loaded.view()));
        whole = std::move(loaded);
      }
      gather_in_c_order(bytes_of(whole.view()).data(), header.shape, offset, target);
    } else {
      file.read(header.data_offset + (offset * static_cast<std::int64_t>(size_of(header.dtype))),
                bytes_of(target));
    }
    if (header.swap_bytes) swap_bytes(target);
  }

  void narrow_all(std::int64_t offset, View from, float* to) const {
    const double* values = from.as<double>();
    for (std::int64_t i = 0; i < from.size; ++i) {
      to[i] = static_cast<float>(values[i]);
      if (std::isinf(to[i]) && !std::isinf(values[i])) {
        fail(ErrorCode::bad_message, "cannot read '", file.path().string(), "': the value ", values[i],
             " at index ", npy::format_tuple(unravel(offset + i, header.shape)), " overflows float32");
      }
    }
  }

  void convert(std::int64_t offset, View from, View to) const {
    if (from.dtype == DType::float64) {
      narrow_all(offset, from, to.as<float>());
    } else if (from.dtype == DType::float32) {
      widen_all<float>(from, to.as<double>());
    } else if (to.dtype == DType::float32) {
      widen_all<Float16>(from, to.as<float>());
    } else {
      widen_all<Float16>(from, to.as<double>());
    }
  }

  InputFile file;
  npy::Header header;
  Buffer whole;  ///< The data of a file in Fortran order.
  Buffer chunk;  ///< Elements of the file's type on their way to another.
};

NpyReader::NpyReader(const std::filesystem::path& path) : impl_(std::make_unique<Impl>(path)) {}
NpyReader::NpyReader(NpyReader&&) noexcept = default;
NpyReader& NpyReader::operator=(NpyReader&&) noexcept = default;
NpyReader::~NpyReader() = default;

const std::vector<std::int64_t>& NpyReader::shape() const { return impl_->header.shape; }
std::int64_t NpyReader::size() const { return impl_->header.elements; }
DType NpyReader::dtype() const { return impl_->header.dtype; }

void NpyReader::read(std::int64_t offset, View target) {
  const bool convertible = target.dtype == DType::float32 || target.dtype == DType::float64;
  if (target.device.is_cuda() || (target.dtype != dtype() && !convertible)) {
    fail(ErrorCode::invalid_argument, "cannot read a ", name_of(dtype()), " array into a ",
         name_of(target.dtype), " view on ", name_of(target.device));
  }
  detail::check_range(offset, target.size, size());
  if (target.size == 0) return;
  if (target.dtype == dtype()) {
    impl_->fetch(offset, target);
    return;
  }
  if (impl_->chunk.size() == 0)
    impl_->chunk = Buffer(Device::cpu(), dtype(), std::min(chunk_elements, size()));
  for (std::int64_t done = 0; done < target.size; done += chunk_elements) {
    const View chunk = impl_->chunk.view().slice(0, std::min(chunk_elements, target.size - done));
    impl_->fetch(offset + done, chunk);
    impl_->convert(offset + done, chunk, target.slice(done, chunk.size));
  }
}

}  // namespace gradwire
