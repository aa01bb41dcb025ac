#include "core/fail.hpp"
#include "gradwire/file.hpp"
#include "gradwire/npy.hpp"
#include "memory/files/npy_header.hpp"

namespace gradwire {

struct NpyWriter::Impl {
  Impl(const std::filesystem::path& path, const std::string& header, std::int64_t elements, DType type)
      : file(path, std::ssize(header) + (elements * static_cast<std::int64_t>(size_of(type)))),
        dtype(type),
        missing(elements) {
    file.append(std::as_bytes(std::span(header)));
  }

  StagedFile file;
  DType dtype;
  std::int64_t missing;
};

NpyWriter::NpyWriter(const std::filesystem::path& path, std::span<const std::int64_t> shape, DType dtype) {
  const std::int64_t elements = npy::count_elements(shape);
  if (elements < 0 || (dtype != DType::float16 && dtype != DType::float32 && dtype != DType::float64)) {
    fail(ErrorCode::invalid_argument, "cannot write a ", name_of(dtype), " array of shape ",
         npy::format_tuple(shape), " as .npy");
  }
  impl_ = std::make_unique<Impl>(path, npy::format_header(shape, dtype), elements, dtype);
}

NpyWriter::NpyWriter(NpyWriter&&) noexcept = default;
NpyWriter& NpyWriter::operator=(NpyWriter&&) noexcept = default;
NpyWriter::~NpyWriter() = default;

void NpyWriter::append(ConstView elements) {
  detail::check_dtype(impl_->dtype, elements.dtype);
  if (elements.device.is_cuda() || elements.size < 0 || elements.size > impl_->missing) {
    fail(ErrorCode::invalid_argument, "cannot append ", elements.size, " elements on ",
         name_of(elements.device), " to an array that takes ", impl_->missing, " more from the CPU");
  }
  impl_->file.append({static_cast<const std::byte*>(elements.data), elements.bytes()});
  impl_->missing -= elements.size;
}

void NpyWriter::commit() {
  if (impl_->missing != 0) {
    fail(ErrorCode::invalid_argument, "cannot commit an array that lacks ", impl_->missing, " element(s)");
  }
  impl_->file.commit();
}

}  // namespace gradwire
