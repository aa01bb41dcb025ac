#include "encode/message_coder.hpp"

#include "memory/records.hpp"

namespace gradwire::native {

MessageCoder::MessageCoder(Device device, Layout layout, const CodecMemory& shared)
    : layout_(std::move(layout)), memory_(shared), segments_(place_records(layout_.segments, device)) {
  std::vector<int> tables;
  for (std::size_t index = 0; index < layout_.segments.size(); ++index) {
    tables.insert(tables.end(), layout_.segments[index].tiles, static_cast<int>(index));
  }
  for (const Segment& segment : layout_.segments) tables.insert(tables.end(), segment.tiles, segment.history);
  tile_tables_ = place_records(tables, device);

  memory_.segments = records_in<Segment>(segments_);
  memory_.segment_of_tile = records_in<int>(tile_tables_);
  memory_.history_of_tile = memory_.segment_of_tile + layout_.tiles;
  memory_.message_words = layout_.message_words;
  memory_.elements = layout_.elements;
  memory_.raw_elements = layout_.raw_elements;
  memory_.capacity = layout_.capacity;
  memory_.layout_hash = layout_.hash;
}

std::unique_ptr<MessageCoder> make_coder(Device device, Layout layout, const CodecMemory& shared,
                                         const CodecOptions& options) {
  if (device.is_cuda()) return make_cuda_coder(std::move(layout), shared, device);
  return make_cpu_coder(std::move(layout), shared, options.simd.value_or(best_simd()), options.threads);
}

}  // namespace gradwire::native
