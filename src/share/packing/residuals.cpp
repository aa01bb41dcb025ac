#include "share/packing/residuals.hpp"

#include <algorithm>

#include "core/divide.hpp"
#include "memory/records.hpp"

namespace gradwire::packing {
namespace {

constexpr std::int64_t chunk_bytes = sizeof(Chunk);

}  // namespace

Residuals::Residuals(Device device, std::span<const std::int64_t> lengths, bool can_undo, int threads)
    : device_(device), threads_(threads), can_undo_(can_undo) {
  constexpr std::int64_t chunk_elements = std::int64_t{chunk_tiles} * tile_elements;
  for (int tensor = 0; tensor < std::ssize(lengths); ++tensor) {
    for (std::int64_t first = 0; first < lengths[tensor]; first += chunk_elements) {
      const std::int64_t elements = std::min(lengths[tensor] - first, chunk_elements);
      chunks_.push_back({elements_, first, tile_count_, static_cast<int>(elements), tensor});
      elements_ += elements;
      tile_count_ += divide_up(elements, tile_elements);
    }
    first_chunks_.push_back(std::ssize(chunks_));
  }
  if (device.is_cuda()) preload_on_gpu(device);
  placed_chunks_ = place_records(chunks_, device);
}

void Residuals::make() {
  tiles_ = Buffer::zeros(device_, DType::uint8, tile_count_ * std::int64_t{sizeof(Tile)});
  codes_ = Buffer::zeros(device_, DType::uint8, (can_undo_ ? 2 : 1) * elements_ * std::int64_t{sizeof(Code)});
  are_made_ = true;
}

void Residuals::unpack(const Selection& tensors, float* values, Stream stream) const {
  run(Pass::Kind::unpack, tensors, values, nullptr, stream);
}

void Residuals::pack(const Selection& tensors, float* values, Stream stream) const {
  run(Pass::Kind::pack, tensors, values, nullptr, stream);
}

void Residuals::blend(const ResultUse* uses, Stream stream) const {
  run(Pass::Kind::blend, placed_chunks_, nullptr, uses, stream);
}

void Residuals::clear(Stream stream) const {
  zero(tiles_.view(), stream);
  zero(codes_.view(), stream);
}

Residuals::Selection Residuals::only(std::size_t tensor) const {
  const std::int64_t first = first_chunks_[tensor];
  return placed_chunks_.slice(first * chunk_bytes, (first_chunks_[tensor + 1] - first) * chunk_bytes);
}

Residuals::Selection Residuals::select(std::span<const std::size_t> tensors,
                                       std::span<const std::int64_t> starts) const {
  std::vector<Chunk> chosen;
  for (const std::size_t tensor : tensors) {
    for (std::int64_t index = first_chunks_[tensor]; index < first_chunks_[tensor + 1]; ++index)
      chosen.emplace_back(chunks_[index]).first_value += starts[tensor];
  }
  return place_records(chosen, device_);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the pass may write through it.
void Residuals::run(Pass::Kind kind, const Buffer& chunks, float* values, const ResultUse* uses,
                    Stream stream) const {
  const Pass pass{.kind = kind,
                  .chunks = records_in<Chunk>(chunks),
                  .count = chunks.size() / chunk_bytes,
                  .tiles = records_in<Tile>(tiles_),
                  .codes = records_in<Code>(codes_),
                  .second_place = can_undo_ ? elements_ : 0,
                  .values = values,
                  .uses = uses};
  device_.is_cuda() ? run_on_gpu(device_, pass, stream) : run_on_cpu(pass, threads_);
}

}  // namespace gradwire::packing
