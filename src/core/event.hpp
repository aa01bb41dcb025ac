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

 private:
  Device device_;
  CUevent_st* event_ = nullptr;
};

}  // namespace gradwire
