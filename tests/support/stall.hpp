#pragma once

#include <cstdint>

#include "gradwire/buffer.hpp"

namespace gradwire::test {

/// Holds up a GPU's stream with a spinning kernel, until it is released or `longest` has passed. On the
/// CPU it does nothing.
class Stall {
 public:
  Stall(Device device, Seconds longest, Stream stream)
      : pinned_(Buffer::on_host(device, DType::int32, 1)), state_(pinned_.view().as<std::int32_t>()) {
    *state_ = holding;
    if (device.is_cuda()) launch(device, longest, stream);
  }
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall() { release(); }

  void release() { *state_ = released; }
  [[nodiscard]] bool has_expired() const { return *state_ == expired; }

  static constexpr std::int32_t holding = 0;
  static constexpr std::int32_t released = 1;
  static constexpr std::int32_t expired = 2;

 private:
  void launch(Device gpu, Seconds longest, Stream stream);

  Buffer pinned_;
  volatile std::int32_t* state_;
};

}  // namespace gradwire::test
