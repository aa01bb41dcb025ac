#include "share/checkpoint/saved_mean.hpp"

#include <algorithm>

#include "comm/agreement.hpp"
#include "share/checkpoint/flat_state.hpp"

namespace gradwire::checkpoint {
namespace {

constexpr std::int64_t width = sizeof(float);

std::int64_t longest(std::span<const SavedFile> files, Section Outline::* vector) {
  std::int64_t bytes = 0;
  for (const SavedFile& file : files) bytes = std::max(bytes, (file.outline.*vector).bytes);
  return bytes;
}

std::int64_t piece_elements(std::span<const SavedFile> files) {
  const std::int64_t bytes = std::max(longest(files, &Outline::residuals), longest(files, &Outline::dropped));
  return std::min(bytes, piece_bytes) / width;
}

}  // namespace

SavedMean::SavedMean(Transport& transport, std::span<const SavedFile> files)
    : transport_(transport),
      files_(files),
      stream_(transport.device()),
      on_device_(transport.device(), DType::float32, piece_elements(files)),
      values_(on_device_.size()),
      sums_(on_device_.size()) {}

void SavedMean::read_share(Section Outline::* vector, std::int64_t offset, std::span<float> piece) {
  std::ranges::fill(sums_, 0);
  for (const SavedFile& file : files_) {
    const Section section = file.outline.*vector;
    if (file.reader != transport_.rank() || section.bytes == 0) continue;
    file.read(section.offset + offset, std::as_writable_bytes(piece));
    for (std::size_t index = 0; index < piece.size(); ++index) sums_[index] += piece[index];
  }
  // Dividing before the sum over ranks keeps that from overflowing.
  const auto ranks = static_cast<double>(files_.size());
  for (std::size_t index = 0; index < piece.size(); ++index)
    piece[index] = static_cast<float>(sums_[index] / ranks);
}

void SavedMean::stream(Section Outline::* vector, float factor, const Sink& sink) {
  const std::int64_t bytes = longest(files_, vector);
  for (std::int64_t offset = 0; offset < bytes; offset += piece_bytes) {
    const std::span piece = std::span(values_).first(std::min(bytes - offset, piece_bytes) / width);
    const View shared = on_device_.view().slice(0, std::ssize(piece));
    comm::succeed_or_fail_together(transport_, [&] {
      read_share(vector, offset, piece);
      copy(view_of(piece), shared, stream_.get());
    });
    transport_.all_reduce(shared, stream_.get());
    transport_.synchronize(stream_.get());
    comm::succeed_or_fail_together(transport_, [&] {
      copy(shared, view_of(piece), stream_.get());
      synchronize(transport_.device(), stream_.get());
      for (float& value : piece) value *= factor;
      sink(std::as_bytes(piece));
    });
  }
}

}  // namespace gradwire::checkpoint
