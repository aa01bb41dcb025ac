#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "gradwire/view.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

/// One copy, on one device, of each small table that is asked for. It is thread-safe. Nothing is evicted:
/// what does not fit the budget is copied afresh each time.
class ConstantCache {
 public:
  /// Keeps the memory alive, even past clear() and the cache's end.
  using Constant = std::shared_ptr<const ConstView>;

  struct Stats {
    std::size_t bytes = 0;  ///< The elements' size. The host keeps as many for the keys.
    std::int64_t entries = 0;
    std::int64_t hits = 0;
    std::int64_t uncached = 0;  ///< Requests that did not fit.
  };

  ConstantCache(Device device, std::size_t budget_bytes);
  ConstantCache(const ConstantCache&) = delete;
  ConstantCache& operator=(const ConstantCache&) = delete;
  ~ConstantCache();

  /// The device's copy of `values`, which are in host memory. It is complete for every stream. Equal types
  /// and bits give the same memory, and then the call neither allocates nor waits for the device.
  [[nodiscard]] Constant get(ConstView values);

  void clear();
  [[nodiscard]] Stats stats() const;

 private:
  struct [[gnu::visibility("hidden")]] Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire

#pragma GCC visibility pop
