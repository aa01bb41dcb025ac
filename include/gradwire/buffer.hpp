#pragma once

#include <cstdint>
#include <memory>

#include "gradwire/view.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

/// Typed memory, uninitialised and aligned to `alignment`. It is freed with the last slice that shares it.
/// Allocating and freeing GPU or pinned memory may wait for the whole device: keep both out of a step.
class Buffer {
 public:
  static constexpr std::size_t alignment = 256;

  Buffer() = default;
  Buffer(Device device, DType dtype, std::int64_t size);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer() = default;

  /// Page-locked host memory, which every GPU can also address. Its views are on the CPU.
  [[nodiscard]] static Buffer pinned(Device gpu, DType dtype, std::int64_t size);
  /// Host memory that `device` can address: pinned for a GPU, and ordinary for the CPU.
  [[nodiscard]] static Buffer on_host(Device device, DType dtype, std::int64_t size);
  /// Someone else's memory, aligned as it comes. The buffer and its slices keep `owner` alive.
  [[nodiscard]] static Buffer borrowed(View view, std::shared_ptr<void> owner = nullptr);
  /// Memory that is zero, for every stream, when the call returns.
  [[nodiscard]] static Buffer zeros(Device device, DType dtype, std::int64_t size);
  /// A copy of `source` that is complete, for every stream, when the call returns.
  [[nodiscard]] static Buffer copy_of(ConstView source, Device device);

  [[nodiscard]] View view() const { return view_; }
  [[nodiscard]] std::int64_t size() const { return view_.size; }

  /// A part of this buffer that keeps all of it alive.
  [[nodiscard]] Buffer slice(std::int64_t offset, std::int64_t count) const;

 private:
  Buffer(std::shared_ptr<void> owner, View view) : owner_(std::move(owner)), view_(view) {}

  std::shared_ptr<void> owner_;
  View view_;
};

/// How many times this process has allocated a Buffer. A warm step leaves it unchanged.
[[nodiscard]] std::int64_t buffer_allocations();

}  // namespace gradwire

#pragma GCC visibility pop
