#include "gradwire/constant_cache.hpp"

#include <map>
#include <mutex>
#include <string_view>

#include "core/fail.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire {
namespace {

using Key = std::pair<DType, std::string_view>;

struct Entry {
  std::string bytes;  ///< What its key points at.
  Buffer memory;
  ConstView view;
};

ConstantCache::Constant constant_of(const std::shared_ptr<Entry>& entry) { return {entry, &entry->view}; }

}  // namespace

struct ConstantCache::Impl {
  Impl(Device on, std::size_t budget_bytes) : device(on), budget(budget_bytes) {}

  const Device device;
  const std::size_t budget;
  std::mutex mutex;
  std::map<Key, std::shared_ptr<Entry>> entries;
  Stats stats;
};

ConstantCache::ConstantCache(Device device, std::size_t budget_bytes)
    : impl_(std::make_unique<Impl>(device, budget_bytes)) {
  require_available(device);
}

ConstantCache::~ConstantCache() = default;

ConstantCache::Constant ConstantCache::get(ConstView values) {
  if (values.device.is_cuda() || values.size < 0 || (values.data == nullptr && values.size > 0)) {
    fail(ErrorCode::invalid_argument, "a constant's values must be in host memory, not ", values.size, " on ",
         name_of(values.device), values.data == nullptr ? " at null" : "");
  }
  const std::string_view bytes(static_cast<const char*>(values.data), values.bytes());
  const auto look_up = [&]() -> Constant {
    const auto found = impl_->entries.find({values.dtype, bytes});
    if (found == impl_->entries.end()) return nullptr;
    ++impl_->stats.hits;
    return constant_of(found->second);
  };
  {
    const std::scoped_lock lock(impl_->mutex);
    if (Constant found = look_up()) return found;
  }

  // Unlocked, so that hits in other threads do not wait for the device.
  const auto entry = std::make_shared<Entry>();
  entry->memory = Buffer::copy_of(values, impl_->device);
  entry->view = entry->memory.view();

  const std::scoped_lock lock(impl_->mutex);
  if (Constant found = look_up()) return found;
  Stats& stats = impl_->stats;
  if (bytes.size() > impl_->budget - stats.bytes) {
    ++stats.uncached;
  } else {
    entry->bytes = bytes;
    impl_->entries.emplace(Key{values.dtype, entry->bytes}, entry);
    stats.bytes += bytes.size();
    ++stats.entries;
  }
  return constant_of(entry);
}

void ConstantCache::clear() {
  decltype(impl_->entries) freed_unlocked;
  const std::scoped_lock lock(impl_->mutex);
  freed_unlocked.swap(impl_->entries);
  impl_->stats.bytes = 0;
  impl_->stats.entries = 0;
}

ConstantCache::Stats ConstantCache::stats() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->stats;
}

}  // namespace gradwire
