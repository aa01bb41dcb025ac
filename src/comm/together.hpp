#pragma once

#include <functional>
#include <type_traits>
#include <vector>

#include "gradwire/transport.hpp"

// For the start of a transport.
namespace gradwire::comm {

/// Collective. Every rank's `mine`, in rank order.
template <class Record>
[[nodiscard]] std::vector<Record> gather_records(Transport& transport, const Record& mine) {
  static_assert(std::is_trivially_copyable_v<Record>);
  std::vector<Record> all(static_cast<std::size_t>(transport.size()), mine);
  const auto bytes = static_cast<std::int64_t>(all.size() * sizeof(Record));
  transport.all_gather_host({all.data(), bytes, DType::uint8, Device::cpu()});
  return all;
}

/// Collective. Runs `local`. If it throws an Error on any rank, all ranks throw that of the lowest.
void succeed_or_fail_together(Transport& transport, const std::function<void()>& local);

}  // namespace gradwire::comm
