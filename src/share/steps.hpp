#pragma once

#include <optional>

#include "core/event.hpp"
#include "share/scheme.hpp"
#include "share/worker.hpp"

namespace gradwire {

struct detail::BucketPlan {
  BucketPlan(const std::shared_ptr<Scheme>& of, std::span<const TensorSpec> specs,
             std::span<const std::size_t> indices, Device device);

  std::weak_ptr<Scheme> scheme;
  std::vector<std::size_t> tensors;
  std::int64_t elements = 0;
  std::unique_ptr<Exchanger> exchanger;

  // Of the step in progress.
  std::vector<View> gradients;
  Event ready;
};

/// Runs a Sharer's steps: whole, on the caller's stream and thread, or bucket by bucket beside them.
class Steps {
 public:
  using Plan = detail::BucketPlan;

  /// The first three must outlive it.
  Steps(Transport& transport, Scheme& scheme, Meter& meter, std::size_t tensors);

  void run_whole(Plan& bucket, std::span<const View> gradients, Stream stream);

  void start(const std::shared_ptr<Plan>& bucket, std::span<const View> gradients, Stream stream);
  void finish(Stream stream);
  [[nodiscard]] bool in_progress() const { return started_ > 0; }
  [[nodiscard]] bool has_started(std::size_t tensor) const { return started_tensors_[tensor]; }

  /// Returns once the calling thread may use the transport.
  void free_transport();

 private:
  void exchange(Plan& bucket, std::span<const View> gradients, Stream stream);
  void run_started(std::size_t number);
  void forget_step();

  Transport& transport_;
  Scheme& scheme_;
  Meter& meter_;
  OwnedStream stream_;
  Event finished_;
  std::vector<std::shared_ptr<Plan>>
      buckets_;  ///< Room for one a tensor. Never resized: the worker reads it.
  std::size_t started_ = 0;
  std::vector<bool> started_tensors_;
  std::optional<Worker> worker_;  ///< Last, so that it ends first.
};

}  // namespace gradwire
