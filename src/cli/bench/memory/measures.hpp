#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gradwire/device.hpp"

// What `bench memory` measures.
namespace gradwire::cli::bench {

/// An allocator's round is this many requests, and then their release.
inline constexpr std::size_t requests_a_round = 64;

struct AllocatorRow {
  std::string allocator;
  double ns = 0;          ///< The host's time for one request, with its share of the release.
  bool verified = false;  ///< The last round's ranges were aligned, and did not overlap.
};

/// A workspace, std::pmr::monotonic_buffer_resource and the system's allocator, in that order.
[[nodiscard]] std::vector<AllocatorRow> time_allocators(Device device);

/// Requests to the system or the driver, by a perceptron's steps on a workspace that starts empty.
struct TrainingRow {
  std::int64_t while_learning = 0;
  std::int64_t later_steps = 0;
  std::int64_t in_later_steps = 0;
  std::int64_t capacity = 0;
};

[[nodiscard]] TrainingRow count_training_allocations(Device device);

/// Stops the current GPU's pool from giving memory back to the driver, which is cudaMallocAsync's best case.
void keep_driver_pool(Device gpu);
/// cudaMallocAsync for each size, and then cudaFreeAsync.
void driver_pool_round(std::span<const std::int64_t> sizes, std::span<void*> places, Stream stream);

}  // namespace gradwire::cli::bench
