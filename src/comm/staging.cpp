#include "comm/staging.hpp"

#include <limits>
#include <mutex>
#include <utility>
#include <vector>

namespace gradwire::comm {

std::int64_t largest_part(int ranks) {
  // A piece is large enough to hide latency and small enough to stay in cache, until many ranks would make
  // its parts tiny.
  constexpr std::int64_t piece = 4 << 20;
  constexpr std::int64_t smallest_part = 64 << 10;
  const std::int64_t fits_int = std::numeric_limits<int>::max() / ranks;
  return std::min(std::max(piece / ranks, smallest_part), fits_int) / 4 * 4;
}

void keep_until_exit(std::shared_ptr<void> memory) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(memory));
}

void keep_until_exit(Buffer memory) { keep_until_exit(std::make_shared<Buffer>(std::move(memory))); }

}  // namespace gradwire::comm
