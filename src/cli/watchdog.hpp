#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string_view>
#include <thread>

#include "gradwire/device.hpp"

namespace gradwire::cli {

/// How long a rank that gives up lets the other survivors report. Its exit makes the launcher end them.
inline constexpr Seconds report_grace{0.5};

/// Sleeps for report_grace. It takes no lock and allocates nothing, so a signal handler may call it.
void let_survivors_report();

/// Ends the process when a call that has no deadline of its own, such as MPI_Init, takes too long.
class Watchdog {
 public:
  /// If it still exists after `limit`, the process writes `last_words` to stderr and exits. The text must
  /// outlive it. An inner one stands in for the outer while it exists. It allocates nothing.
  class Deadline;

  Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

 private:
  struct Alarm {
    std::chrono::steady_clock::time_point time = std::chrono::steady_clock::time_point::max();
    std::string_view last_words;
    int exit_status = 0;
  };

  Alarm replace(Alarm alarm);
  void watch();

  std::mutex mutex_;
  std::condition_variable ending_;
  bool ended_ = false;
  Alarm alarm_;
  std::thread thread_;
};

class [[nodiscard]] Watchdog::Deadline {
 public:
  Deadline(Watchdog& watchdog, Seconds limit, std::string_view last_words, int exit_status);
  Deadline(const Deadline&) = delete;
  Deadline& operator=(const Deadline&) = delete;
  ~Deadline() { watchdog_.replace(outer_); }

 private:
  Watchdog& watchdog_;
  Alarm outer_;
};

/// Writes "gradwire: TEXT" as one line to stderr, unless the text is empty. It takes no lock and allocates
/// nothing, so it works whatever other threads are stuck in.
void write_line(std::string_view text);

}  // namespace gradwire::cli
