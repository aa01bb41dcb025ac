#include "cli/watchdog.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <utility>

namespace gradwire::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// The watchdog looks at intervals, so that setting a deadline wakes no thread.
constexpr std::chrono::milliseconds interval{100};

/// writev only reads it.
iovec part_of_line(std::string_view text) { return {const_cast<char*>(text.data()), text.size()}; }

}  // namespace

Watchdog::Watchdog() : thread_([this] { watch(); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    ended_ = true;
  }
  ending_.notify_one();
  thread_.join();
}

Watchdog::Alarm Watchdog::replace(Alarm alarm) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(alarm_, alarm);
}

void Watchdog::watch() {
  std::unique_lock lock(mutex_);
  while (!ending_.wait_for(lock, interval, [this] { return ended_; })) {
    if (Clock::now() < alarm_.time) continue;
    alarm(2);  // Writing blocks if the launcher that reads stderr is stuck too.
    write_line(alarm_.last_words);
    if (!alarm_.last_words.empty()) let_survivors_report();
    std::_Exit(alarm_.exit_status);
  }
}

Watchdog::Deadline::Deadline(Watchdog& watchdog, Seconds limit, std::string_view last_words, int exit_status)
    : watchdog_(watchdog),
      outer_(watchdog.replace(
          {Clock::now() + std::chrono::duration_cast<Clock::duration>(limit), last_words, exit_status})) {}

void let_survivors_report() { std::this_thread::sleep_for(report_grace); }

void write_line(std::string_view text) {
  if (text.empty()) return;
  const std::array parts{part_of_line("gradwire: "), part_of_line(text), part_of_line("\n")};
  [[maybe_unused]] const ssize_t written = writev(STDERR_FILENO, parts.data(), parts.size());
}

}  // namespace gradwire::cli
