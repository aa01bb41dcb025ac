#include "comm/leak.hpp"

#include <mutex>
#include <utility>
#include <vector>

namespace gradwire::comm {

void keep_until_exit(std::shared_ptr<void> memory) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<void>>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(memory));
}

void keep_until_exit(Buffer memory) { keep_until_exit(std::make_shared<Buffer>(std::move(memory))); }

}  // namespace gradwire::comm
