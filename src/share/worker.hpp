#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "gradwire/device.hpp"

namespace gradwire {

/// A thread that does numbered jobs in order. It keeps a transport that waits for its peers progressing while
/// the caller computes.
class Worker {
 public:
  /// Every wait in `job` must have a deadline.
  Worker(Device device, std::function<void(std::size_t)> job);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  /// Finishes the jobs first, since peers may be waiting in them.
  ~Worker();

  /// Has job `number` done, and those before it. Numbers count from 0 after each restart.
  void release(std::size_t number);
  /// Waits until all released jobs are done. Throws the error of one that failed; later ones were left out.
  void drain();
  /// After drain.
  void restart();

 private:
  void work(Device device);

  std::function<void(std::size_t)> job_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t released_ = 0;
  std::size_t done_ = 0;
  bool closing_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace gradwire
