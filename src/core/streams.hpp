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

// What the neutral code needs of CUDA's streams. cuda/ defines it.
namespace gpu {

[[nodiscard]] int device_count();
/// For a new thread, which would otherwise start a context on GPU 0.
void make_current(Device device);
[[nodiscard]] Stream create_stream(Device device, bool urgent);
void destroy_stream(Stream stream) noexcept;
[[nodiscard]] bool is_idle(Device device, Stream stream);
/// Whether work on the stream is being recorded into a CUDA graph, not run.
[[nodiscard]] bool is_capturing(Device device, Stream stream);

}  // namespace gpu

}  // namespace gradwire
