#include "share/steps.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace gradwire {

detail::BucketPlan::BucketPlan(const std::shared_ptr<Scheme>& of, std::span<const TensorSpec> specs,
                               std::span<const std::size_t> indices, Device device)
    : scheme(of),
      tensors(indices.begin(), indices.end()),
      exchanger(of->make_exchanger(tensors)),
      gradients(tensors.size()),
      ready(device) {
  for (const std::size_t tensor : tensors) elements += specs[tensor].elements;
}

Steps::Steps(Transport& transport, Scheme& scheme, Meter& meter, std::size_t tensors)
    : transport_(transport),
      scheme_(scheme),
      meter_(meter),
      stream_(transport.device(), OwnedStream::Priority::high),
      finished_(transport.device()),
      buckets_(tensors),
      started_tensors_(tensors) {}

void Steps::run_whole(Plan& bucket, std::span<const View> gradients, Stream stream) {
  scheme_.open_step(stream);
  exchange(bucket, gradients, stream);
  scheme_.close_step(stream);
}

void Steps::start(const std::shared_ptr<Plan>& bucket, std::span<const View> gradients, Stream stream) {
  const Progress progress = transport_.progress();
  if (progress == Progress::one_thread) {
    fail(ErrorCode::invalid_argument,
         "start needs a thread to keep MPI progressing: ask MPI_Init_thread for MPI_THREAD_SERIALIZED, or "
         "use average");
  }
  if (progress == Progress::any_thread && !worker_) {
    worker_.emplace(transport_.device(), [this](std::size_t number) { run_started(number); });
  }
  bucket->ready.record(stream);
  std::ranges::copy(gradients, bucket->gradients.begin());
  for (const std::size_t tensor : bucket->tensors) started_tensors_[tensor] = true;
  const std::size_t number = started_++;
  buckets_[number] = bucket;
  if (worker_) {
    worker_->release(number);
    return;
  }
  try {
    run_started(number);
  } catch (...) {
    forget_step();
    throw;
  }
}

void Steps::finish(Stream stream) {
  if (!in_progress()) return;
  try {
    free_transport();
    scheme_.close_step(stream_.get());
    finished_.record(stream_.get());
    finished_.hold(stream);
  } catch (...) {
    forget_step();
    throw;
  }
  forget_step();
}

void Steps::free_transport() {
  if (worker_) worker_->drain();
}

void Steps::exchange(Plan& bucket, std::span<const View> gradients, Stream stream) {
  const TraceRange range("gradwire bucket");
  meter_.begin_bucket(bucket.elements, stream);
  bucket.exchanger->run(gradients, stream);
}

void Steps::run_started(std::size_t number) {
  Plan& bucket = *buckets_[number];
  bucket.ready.hold(stream_.get());
  if (number == 0) scheme_.open_step(stream_.get());
  exchange(bucket, bucket.gradients, stream_.get());
}

void Steps::forget_step() {
  if (worker_) worker_->restart();
  std::fill_n(buckets_.begin(), started_, nullptr);
  std::fill(started_tensors_.begin(), started_tensors_.end(), false);
  started_ = 0;
}

}  // namespace gradwire
