#pragma once

#include <functional>
#include <type_traits>
#include <vector>

#include "gradwire/transport.hpp"

// Agreement among ranks outside the steps: at the start, for a new bucket or group, and around checkpoints.
namespace gradwire::comm {

/// Collective. Every rank's records, of which all have equally many, in rank order.
template <class Record>
[[nodiscard]] std::vector<Record> gather_records(Transport& transport, const std::vector<Record>& mine) {
  static_assert(std::is_trivially_copyable_v<Record>);
  std::vector<Record> all;
  for (int rank = 0; rank < transport.ranks(); ++rank) all.insert(all.end(), mine.begin(), mine.end());
  const auto bytes = static_cast<std::int64_t>(all.size() * sizeof(Record));
  transport.all_gather_host({all.data(), bytes, DType::uint8, Device::cpu()});
  return all;
}

/// Collective. Every rank's `mine`, in rank order.
template <class Record>
[[nodiscard]] std::vector<Record> gather_records(Transport& transport, const Record& mine) {
  return gather_records(transport, std::vector<Record>{mine});
}

/// Collective. Gives every rank the bytes `mine` of rank `source`, and sends them only where they differ.
/// There `resize(bytes)` gives the room for them.
void copy_from(Transport& transport, int source, std::span<const std::byte> mine,
               const std::function<std::span<std::byte>(std::size_t)>& resize);

/// Collective. Makes `records`, of any number, equal to those of rank `source`.
template <class Record>
void copy_from(Transport& transport, int source, std::vector<Record>& records) {
  static_assert(std::is_trivially_copyable_v<Record>);
  copy_from(transport, source, std::as_bytes(std::span(records)), [&](std::size_t bytes) {
    records.resize(bytes / sizeof(Record));
    return std::as_writable_bytes(std::span(records));
  });
}

/// Collective. Runs `local`. If it throws an Error on any rank, all ranks throw that of the lowest.
void succeed_or_fail_together(Transport& transport, const std::function<void()>& local);

}  // namespace gradwire::comm
