#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

#include "gradwire/device.hpp"

namespace gradwire::comm {

/// How many collectives the GPU has reached, and how many it has ended. Both wrap around.
struct CollectiveCounts {
  std::uint32_t begun = 0;
  std::uint32_t ended = 0;
};

/// A thread that tells when a collective is overdue. The deadline counts from when the GPU reached it or
/// ended the one before, so neither a long queue nor a long pause is an alarm.
///
/// It makes no CUDA call: one could wait for a lock that a stuck caller holds, or spoil a graph's capture.
class Watchdog {
 public:
  /// Calls both functions on its thread, several times a second, until it is destroyed. They must not throw.
  Watchdog(Seconds timeout, std::function<CollectiveCounts()> count,
           std::function<void(bool overdue)> report);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

 private:
  void watch();
  /// Returns false when it is time to stop.
  bool pause();

  Seconds timeout_;
  std::function<CollectiveCounts()> count_;
  std::function<void(bool)> report_;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopped_ = false;
  std::thread thread_;
};

/// The Watchdog's rule, apart from any clock.
class OverdueRule {
 public:
  explicit OverdueRule(Seconds timeout) : timeout_(timeout) {}

  /// Takes what was seen at the time `now`.
  [[nodiscard]] bool is_overdue(CollectiveCounts counts, Seconds now);

 private:
  Seconds timeout_;
  CollectiveCounts last_;
  Seconds since_{};
};

}  // namespace gradwire::comm
