#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "core/streams.hpp"
#include "share/residual_store.hpp"

namespace gradwire {

/// What a Bucket refers to.
struct detail::BucketState {
  BucketState(std::weak_ptr<ResidualStore> owner, std::span<const std::size_t> indices, Device device)
      : store(std::move(owner)),
        tensors(indices.begin(), indices.end()),
        gradients(tensors.size()),
        ready(device) {}

  std::weak_ptr<ResidualStore> store;
  std::vector<std::size_t> tensors;
  std::unique_ptr<Exchanger> exchanger;
  std::weak_ptr<const Terms> terms;  ///< The exchanger was made for these.

  std::vector<View> gradients;  ///< What start was given in the step in progress.
  Event ready;                  ///< It marks where the caller's stream has produced them.
};

/// Runs a step bucket by bucket, on a stream of its own, beside the caller's work. For a transport that waits
/// for its peers it also has a worker thread, so that the transport makes progress while the caller computes.
class BucketScheduler {
 public:
  /// The store must outlive the scheduler.
  BucketScheduler(Device device, ResidualStore& store, std::size_t tensors);
  BucketScheduler(const BucketScheduler&) = delete;
  BucketScheduler& operator=(const BucketScheduler&) = delete;
  /// Finishes the started buckets first, since peers may be waiting in them.
  ~BucketScheduler();

  void start(const std::shared_ptr<detail::BucketState>& bucket, std::span<const View> gradients,
             Progress progress, Stream stream);
  /// Makes `stream` wait for the started buckets. If one failed, it abandons the step and throws.
  void collect(Stream stream);
  /// The same, and ends the step.
  void finish(Stream stream);

  [[nodiscard]] Stream stream() const { return stream_.get(); }
  [[nodiscard]] bool in_progress() const { return started_ > 0; }
  [[nodiscard]] bool has_started(std::size_t tensor) const { return started_tensors_[tensor]; }

  /// Returns once the calling thread may use the transport, or throws the error of a bucket that failed.
  void drain();

 private:
  void run(std::size_t number);
  void work();
  void drain_or_abandon(Stream stream);
  void close(bool failed, Stream stream);

  Device device_;
  ResidualStore& store_;
  OwnedStream stream_;
  Event finished_;
  /// The step's buckets in their order. It has a place for each tensor, so it never moves while the worker
  /// reads it.
  std::vector<std::shared_ptr<detail::BucketState>> buckets_;
  std::size_t started_ = 0;
  std::vector<bool> started_tensors_;
  bool has_begun_ = false;  ///< The store has begun the step.

  std::mutex mutex_;  ///< It guards the next four members.
  std::size_t handed_over_ = 0;
  std::size_t done_ = 0;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::condition_variable changed_;
  std::thread worker_;
};

}  // namespace gradwire
