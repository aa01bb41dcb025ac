#pragma once

#include <memory>
#include <vector>

#include "gradwire/buffer.hpp"

namespace gradwire {

/// Gives its largest buffer to all whom that serves, as the buckets of a step do. They must use it one after
/// the other, and may find anything in it. A buffer is freed with its last user.
class ScratchPool {
 public:
  explicit ScratchPool(Device device) : device_(device) {}

  [[nodiscard]] Device device() const { return device_; }

  /// At least so many.
  [[nodiscard]] std::shared_ptr<const Buffer> floats(std::int64_t count) {
    std::erase_if(rising_, [](const auto& buffer) { return buffer.expired(); });
    std::shared_ptr<const Buffer> buffer = rising_.empty() ? nullptr : rising_.back().lock();
    if (buffer && buffer->size() >= count) return buffer;
    buffer = std::make_shared<const Buffer>(device_, DType::float32, count);
    rising_.push_back(buffer);
    return buffer;
  }

 private:
  Device device_;
  std::vector<std::weak_ptr<const Buffer>> rising_;
};

}  // namespace gradwire
