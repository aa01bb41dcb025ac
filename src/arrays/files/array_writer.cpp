#include <algorithm>
#include <bit>

#include "arrays/files/headers.hpp"
#include "memory/file.hpp"
#include "memory/records.hpp"

namespace gradwire {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const std::filesystem::path& path, const Parts&... parts) {
  fail(ErrorCode::invalid_argument, "cannot write '", path.string(), "': ", parts...);
}

std::string header_for(const std::filesystem::path& path, const array_file::Shape& shape, DType dtype,
                       ArrayFormat format) {
  if (array_file::count_elements(shape) < 0) {
    refuse(path, "no ", name_of(format), " file has the shape ", array_file::format_tuple(shape));
  }
  try {
    return format == ArrayFormat::npy ? array_file::format_npy_header(shape, dtype)
                                      : array_file::format_nd4j_header(shape, dtype, format);
  } catch (const Error& error) {
    refuse(path, error.what());
  }
}

}  // namespace

struct ArrayWriter::Impl {
  Impl(const std::filesystem::path& file_path, const std::string& header, std::int64_t elements, DType type,
       bool swap)
      : path(file_path),
        file(path, std::ssize(header) + (elements * static_cast<std::int64_t>(size_of(type)))),
        dtype(type),
        swap_bytes(swap),
        missing(elements) {
    file.append(std::as_bytes(std::span(header)));
  }

  /// The elements as the file holds them, in host memory.
  ConstView staged(ConstView elements, Stream stream) {
    if (!swap_bytes && !elements.device.is_cuda()) return elements;
    if (chunk.size() < elements.size) chunk = Buffer(Device::cpu(), dtype, elements.size);
    const View on_host = chunk.view().slice(0, elements.size);
    copy_to_host(elements, on_host, stream);
    if (swap_bytes) array_file::swap_bytes(on_host);
    return on_host;
  }

  std::filesystem::path path;
  StagedFile file;
  DType dtype;
  bool swap_bytes;
  std::int64_t missing;
  Buffer chunk;
};

ArrayWriter::ArrayWriter(const std::filesystem::path& path, const std::vector<std::int64_t>& shape,
                         DType dtype, ArrayFormat format)
    : impl_(std::make_unique<Impl>(path, header_for(path, shape, dtype, format),
                                   array_file::count_elements(shape), dtype,
                                   format != ArrayFormat::npy && std::endian::native != std::endian::big)) {}

ArrayWriter::ArrayWriter(ArrayWriter&&) noexcept = default;
ArrayWriter& ArrayWriter::operator=(ArrayWriter&&) noexcept = default;
ArrayWriter::~ArrayWriter() = default;

void ArrayWriter::append(ConstView elements, Stream stream) {
  if (elements.dtype != impl_->dtype || elements.size < 0 || elements.size > impl_->missing) {
    refuse(impl_->path, "it takes ", impl_->missing, " more ", name_of(impl_->dtype), " elements, not ",
           elements.size, " of ", name_of(elements.dtype));
  }
  for (std::int64_t done = 0; done < elements.size; done += array_file::chunk_elements) {
    const std::int64_t count = std::min(array_file::chunk_elements, elements.size - done);
    const ConstView piece = impl_->staged(elements.slice(done, count), stream);
    impl_->file.append({static_cast<const std::byte*>(piece.data), piece.bytes()});
    impl_->missing -= count;
  }
}

void ArrayWriter::commit() {
  if (impl_->missing != 0) refuse(impl_->path, "the array lacks ", impl_->missing, " element(s)");
  impl_->file.commit();
}

void save(const std::filesystem::path& path, ConstView data, const std::vector<std::int64_t>& shape,
          Stream stream) {
  if (array_file::count_elements(shape) != data.size) {
    refuse(path, "the shape ", array_file::format_tuple(shape), " does not fit ", data.size, " elements");
  }
  ArrayWriter writer(path, shape, data.dtype, format_for(path));
  writer.append(data, stream);
  writer.commit();
}

}  // namespace gradwire
