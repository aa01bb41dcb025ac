#pragma once

// Moves plain structs and other small data between the host and any device.

#include <type_traits>
#include <vector>

#include "gradwire/buffer.hpp"

namespace gradwire {

/// Copies after the work on `stream`, and waits with a deadline.
inline void copy_to_host(ConstView from, View to, Stream stream) {
  // A copy to pageable memory would wait for the stream by itself, and without a deadline.
  synchronize(from.device, stream);
  copy(from, to, stream);
  synchronize(from.device, stream);
}

template <class Record>
[[nodiscard]] Buffer place_records(const std::vector<Record>& records, Device device) {
  static_assert(std::is_trivially_copyable_v<Record>);
  const auto bytes = static_cast<std::int64_t>(records.size() * sizeof(Record));
  return Buffer::copy_of({static_cast<const void*>(records.data()), bytes, DType::uint8, Device::cpu()},
                         device);
}

/// As the buffer's device addresses them.
template <class Record>
[[nodiscard]] Record* records_in(const Buffer& buffer) {
  return static_cast<Record*>(buffer.view().data);
}

/// Waits for `stream`.
template <class Record>
[[nodiscard]] std::vector<Record> fetch_records(const Buffer& buffer, Stream stream) {
  const ConstView bytes = buffer.view().as_bytes();
  std::vector<Record> records(bytes.bytes() / sizeof(Record));
  copy_to_host(bytes, {records.data(), bytes.size, DType::uint8, Device::cpu()}, stream);
  return records;
}

/// Waits for `stream`.
template <class Record>
void store_records(const std::vector<Record>& records, const Buffer& buffer, Stream stream) {
  const View bytes = buffer.view().as_bytes();
  copy({records.data(), static_cast<std::int64_t>(records.size() * sizeof(Record)), DType::uint8}, bytes,
       stream);
  synchronize(bytes.device, stream);
}

}  // namespace gradwire
