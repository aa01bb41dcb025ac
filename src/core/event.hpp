#pragma once

#include "gradwire/device.hpp"

struct CUevent_st;

namespace gradwire {

/// Orders one stream after another without a wait on the host. On the CPU it does nothing.
class Event {
 public:
  explicit Event(Device device);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  void record(Stream stream);
  /// Later work on `stream` waits for what was last recorded.
  void hold(Stream stream) const;
  /// Whether what was last recorded has run. True if nothing was.
  [[nodiscard]] bool is_done() const;
  /// Blocks the host until is_done(). Throws ErrorCode::timeout past the deadline.
  void wait(Seconds timeout = default_timeout) const;

 private:
  Device device_;
  CUevent_st* event_ = nullptr;
};

}  // namespace gradwire
