#pragma once

#include "comm/nccl/watchdog.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::comm {

/// Counts collectives as the GPU gets to them, with a kernel before and after each. Unlike events, the counts
/// can be read without a CUDA call, and follow the replays of a graph.
class CollectiveCounter {
 public:
  explicit CollectiveCounter(Device device);

  /// In stream order, on the current device.
  void begin(Stream stream) const;
  void end(Stream stream) const;

  /// For any thread.
  [[nodiscard]] CollectiveCounts read() const;

  /// After a failure, when streams and graphs may count at any later time.
  void abandon();

 private:
  Buffer pinned_;
  CollectiveCounts* counts_;
};

}  // namespace gradwire::comm
