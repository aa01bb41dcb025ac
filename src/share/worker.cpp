#include "share/worker.hpp"

#include "core/streams.hpp"

namespace gradwire {

Worker::Worker(Device device, std::function<void(std::size_t)> job)
    : job_(std::move(job)), thread_([this, device] { work(device); }) {}

Worker::~Worker() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Worker::release(std::size_t number) {
  {
    const std::scoped_lock lock(mutex_);
    released_ = number + 1;
  }
  changed_.notify_all();
}

void Worker::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_ == released_; });
  if (failure_) std::rethrow_exception(failure_);
}

void Worker::restart() {
  const std::scoped_lock lock(mutex_);
  released_ = 0;
  done_ = 0;
  failure_ = nullptr;
}

void Worker::work(Device device) {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || done_ < released_; });
    if (done_ == released_) return;
    const std::size_t number = done_;
    std::exception_ptr failure = failure_;
    lock.unlock();
    try {
      if (device.is_cuda()) gpu::make_current(device);
      if (!failure) job_(number);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = std::move(failure);
    if (++done_ == released_) changed_.notify_all();
  }
}

}  // namespace gradwire
