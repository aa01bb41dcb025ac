#include <atomic>
#include <new>
#include <utility>

#include "comm/leak.hpp"
#include "comm/nccl/counter.hpp"
#include "core/cuda/launch.cuh"

namespace gradwire::comm {
namespace {

/// Streams may count at once, but the host only reads.
__global__ void count_kernel(std::uint32_t* count) {
  atomicAdd(count, 1U);
  __threadfence_system();
}

}  // namespace

CollectiveCounter::CollectiveCounter(Device device)
    : pinned_(Buffer::pinned(device, DType::uint8, sizeof(CollectiveCounts))),
      counts_(new (pinned_.view().data) CollectiveCounts) {}

void CollectiveCounter::begin(Stream stream) const { gpu::launch(count_kernel, {}, stream, &counts_->begun); }

void CollectiveCounter::end(Stream stream) const { gpu::launch(count_kernel, {}, stream, &counts_->ended); }

CollectiveCounts CollectiveCounter::read() const {
  // In this order, no more seem to have ended than have begun.
  const std::uint32_t ended = std::atomic_ref(counts_->ended).load();
  return {.begun = std::atomic_ref(counts_->begun).load(), .ended = ended};
}

void CollectiveCounter::abandon() { keep_until_exit(std::move(pinned_)); }

}  // namespace gradwire::comm
