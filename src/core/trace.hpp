#pragma once

namespace gradwire {

/// Names a scope for NVIDIA's profilers. Without CUDA it does nothing.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace gradwire
