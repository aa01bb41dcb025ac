#include "encode/coder.hpp"

#include "memory/records.hpp"

namespace gradwire::native {

Coder::Coder(Device device, Layout layout, CodecMemory shared, const CodecOptions& options)
    : layout_(std::move(layout)), segments_(place_records(layout_.segments, device)) {
  std::vector<int> tables;
  for (std::size_t index = 0; index < layout_.segments.size(); ++index) {
    tables.insert(tables.end(), layout_.segments[index].tiles, static_cast<int>(index));
  }
  for (const Segment& segment : layout_.segments) tables.insert(tables.end(), segment.tiles, segment.state);
  tile_tables_ = place_records(tables, device);

  shared.segments = records_in<Segment>(segments_);
  shared.segment_of_tile = records_in<int>(tile_tables_);
  shared.state_of_tile = shared.segment_of_tile + layout_.tiles;
  shared.message_words = layout_.message_words;
  shared.elements = layout_.elements;
  shared.raw_elements = layout_.raw_elements;
  shared.capacity = layout_.capacity;
  shared.layout_hash = layout_.hash;
  backend_ = device.is_cuda()
                 ? make_cuda_backend(layout_, shared, device)
                 : make_cpu_backend(layout_, shared, options.simd.value_or(best_simd()), options.threads);
}

}  // namespace gradwire::native
