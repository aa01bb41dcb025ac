#pragma once

#include <functional>
#include <type_traits>
#include <vector>

#include "gradwire/transport.hpp"

// Agreement among ranks outside the steps: at the start, for a new bucket, and around checkpoints.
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

/// Collective. Runs `local`. If it throws an Error on any rank, all ranks throw that of the lowest.
void succeed_or_fail_together(Transport& transport, const std::function<void()>& local);

}  // namespace gradwire::comm
