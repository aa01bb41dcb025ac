#pragma once

#include <map>
#include <memory>

#include "gradwire/buffer.hpp"

namespace gradwire {

/// Gives one buffer to all who ask for the same size, as the buckets of a model's repeated layers do. They
/// must use it one after the other, and may find anything in it. It is freed with its last user.
class ScratchPool {
 public:
  explicit ScratchPool(Device device) : device_(device) {}

  [[nodiscard]] Device device() const { return device_; }

  [[nodiscard]] std::shared_ptr<const Buffer> floats(std::int64_t count) {
    std::erase_if(buffers_, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<const Buffer> buffer = buffers_[count].lock();
    if (!buffer) buffer = std::make_shared<const Buffer>(device_, DType::float32, count);
    buffers_[count] = buffer;
    return buffer;
  }

 private:
  Device device_;
  std::map<std::int64_t, std::weak_ptr<const Buffer>> buffers_;
};

}  // namespace gradwire
