#include "share/scheduler.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "core/streams.hpp"

namespace gradwire {

BucketScheduler::BucketScheduler(Device device, ResidualStore& store, std::size_t tensors)
    : device_(device),
      store_(store),
      stream_(device, OwnedStream::Priority::high),
      finished_(device),
      buckets_(tensors),
      started_tensors_(tensors) {}

BucketScheduler::~BucketScheduler() {
  if (!worker_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  worker_.join();
}

void BucketScheduler::start(const std::shared_ptr<detail::BucketState>& bucket,
                            std::span<const View> gradients, Progress progress, Stream stream) {
  if (progress == Progress::one_thread) {
    fail(ErrorCode::invalid_argument,
         "start needs a thread to keep MPI progressing: ask MPI_Init_thread for MPI_THREAD_SERIALIZED, or "
         "use average");
  }
  if (progress == Progress::any_thread && !worker_.joinable()) worker_ = std::thread([this] { work(); });
  bucket->ready.record(stream);
  std::ranges::copy(gradients, bucket->gradients.begin());
  for (const std::size_t tensor : bucket->tensors) started_tensors_[tensor] = true;
  buckets_[started_++] = bucket;
  if (progress == Progress::any_thread) {
    const std::scoped_lock lock(mutex_);
    handed_over_ = started_;
    changed_.notify_all();
    return;
  }
  try {
    run(started_ - 1);
  } catch (...) {
    close(true, stream);
    throw;
  }
}

void BucketScheduler::collect(Stream stream) {
  if (!in_progress()) return;
  drain_or_abandon(stream);
  finished_.record(stream_.get());
  finished_.hold(stream);
}

void BucketScheduler::finish(Stream stream) {
  if (!in_progress()) return;
  drain_or_abandon(stream);
  close(false, stream);
}

void BucketScheduler::drain_or_abandon(Stream stream) {
  try {
    drain();
  } catch (...) {
    close(true, stream);
    throw;
  }
}

void BucketScheduler::drain() {
  std::unique_lock lock(mutex_);
  // Every wait inside a bucket has a deadline, so this one needs none.
  changed_.wait(lock, [&] { return done_ == handed_over_; });
  if (failure_) std::rethrow_exception(failure_);
}

void BucketScheduler::run(std::size_t number) {
  detail::BucketState& bucket = *buckets_[number];
  bucket.ready.hold(stream_.get());
  if (number == 0) store_.begin_step(stream_.get());
  has_begun_ = true;
  bucket.exchanger->run(bucket.gradients, stream_.get());
}

void BucketScheduler::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || done_ < handed_over_; });
    if (done_ == handed_over_) return;
    const std::size_t number = done_;
    std::exception_ptr failure = failure_;
    lock.unlock();
    try {
      if (device_.is_cuda()) gpu::make_current(device_);
      if (!failure) run(number);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = std::move(failure);
    if (++done_ == handed_over_) changed_.notify_all();
  }
}

void BucketScheduler::close(bool failed, Stream stream) {
  {
    const std::scoped_lock lock(mutex_);
    handed_over_ = 0;
    done_ = 0;
    failure_ = nullptr;
  }
  std::fill_n(buckets_.begin(), started_, nullptr);
  std::fill(started_tensors_.begin(), started_tensors_.end(), false);
  started_ = 0;
  if (!std::exchange(has_begun_, false)) return;
  failed ? store_.abandon_step(stream_.get()) : store_.end_step(stream_.get());
  finished_.record(stream_.get());
  finished_.hold(stream);
}

}  // namespace gradwire
