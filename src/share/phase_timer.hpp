#pragma once

#include "core/trace.hpp"
#include "gradwire/buffer.hpp"
#include "gradwire/sharer.hpp"
#include "share/ops/launch.hpp"

namespace gradwire {

/// Times phases and counts bytes in the device's own memory, so that it needs no wait and counts a graph's
/// replays.
class PhaseTimer {
 public:
  explicit PhaseTimer(Device device);

  /// Profilers show the bucket for as long as the returned object lives.
  [[nodiscard]] TraceRange begin_bucket(std::int64_t elements, Stream stream) {
    end(Phase::idle, {.elements = elements}, stream);
    return TraceRange("gradwire bucket");
  }

  /// Runs `work`. The phase also gets whatever was queued since the last one ended.
  template <class Work>
  void time(Phase phase, Stream stream, Work work, Traffic traffic = {}) {
    const TraceRange range(trace_name(phase));
    work();
    end(phase, traffic, stream);
  }

  /// One Readings record, on the device.
  [[nodiscard]] ConstView readings() const { return readings_.view(); }

  /// The steps so far had this number of ranks, and later ones may not. It waits for the stream.
  void end_group(int ranks, Stream stream);

  /// Gives the times and bytes. It waits for the stream.
  [[nodiscard]] SharerStats read(int ranks, Stream stream) const;

 private:
  [[nodiscard]] static const char* trace_name(Phase phase);
  void end(Phase phase, Traffic traffic, Stream stream);

  Device device_;
  Buffer readings_;
  // The elements that earlier groups averaged, and what a ring would have sent for them.
  std::int64_t earlier_elements_ = 0;
  std::int64_t earlier_dense_bytes_ = 0;
};

}  // namespace gradwire
