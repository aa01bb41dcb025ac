#include "comm/nccl/watchdog.hpp"

#include <utility>

namespace gradwire::comm {

bool OverdueRule::is_overdue(CollectiveCounts counts, Seconds now) {
  const bool still_waiting = last_.begun != last_.ended && counts.ended == last_.ended;
  if (!still_waiting) since_ = now;
  last_ = counts;
  return now - since_ > timeout_;
}

Watchdog::Watchdog(Seconds timeout, std::function<CollectiveCounts()> count, std::function<void(bool)> report)
    : timeout_(timeout), count_(std::move(count)), report_(std::move(report)), thread_([this] { watch(); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

void Watchdog::watch() {
  OverdueRule rule(timeout_);
  while (pause()) report_(rule.is_overdue(count_(), std::chrono::steady_clock::now().time_since_epoch()));
}

bool Watchdog::pause() {
  constexpr std::chrono::milliseconds interval{50};
  std::unique_lock lock(mutex_);
  return !stop_.wait_for(lock, interval, [this] { return stopped_; });
}

}  // namespace gradwire::comm
