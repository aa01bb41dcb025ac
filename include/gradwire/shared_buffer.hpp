#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "gradwire/buffer.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

/// Memory that other processes of the same user on this node can open: CUDA IPC on a GPU, shared memory on
/// the CPU. It starts as zeros. The processes order their accesses themselves, by synchronising their streams
/// and then meeting. A GPU's buffer must stay alive here until the others have let go of theirs.
class SharedBuffer {
 public:
  /// Plain bytes, to be sent by any means. It opens for as long as the buffer or a slice is alive here.
  using Handle = std::array<std::byte, 128>;

  /// `size` is at least 1.
  SharedBuffer(Device device, DType dtype, std::int64_t size);

  [[nodiscard]] const Buffer& buffer() const { return buffer_; }
  [[nodiscard]] const Handle& handle() const { return handle_; }

  /// In another process. `device` is the CPU for the CPU's memory, and otherwise a GPU that can reach it.
  [[nodiscard]] static Buffer open(const Handle& handle, Device device);

 private:
  Buffer buffer_;
  Handle handle_{};
};

}  // namespace gradwire

#pragma GCC visibility pop
