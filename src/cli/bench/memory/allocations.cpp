#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <memory_resource>

#include "cli/bench/memory/measures.hpp"
#include "gradwire/workspace.hpp"

namespace gradwire::cli::bench {
namespace {

using Places = std::array<void*, requests_a_round>;

struct Contender {
  std::string name;
  int rounds;  ///< In one sample, which is then far longer than a tick of the clock.
  std::function<void(Places&)> round;
};

/// From 100 bytes to 60 KB, and none a multiple of the alignment.
std::vector<std::int64_t> request_sizes() {
  std::vector<std::int64_t> sizes(requests_a_round);
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    sizes[index] = 100 + static_cast<std::int64_t>(index * 37 % 59 * 1024);
  }
  return sizes;
}

bool are_aligned_and_apart(const Places& places, std::span<const std::int64_t> sizes) {
  std::vector<std::pair<std::uintptr_t, std::int64_t>> ranges;
  ranges.reserve(places.size());
  for (std::size_t index = 0; index < places.size(); ++index) {
    ranges.emplace_back(reinterpret_cast<std::uintptr_t>(places[index]), sizes[index]);
  }
  std::ranges::sort(ranges);
  std::uintptr_t free_from = 1;
  for (const auto& [start, bytes] : ranges) {
    if (start < free_from || start % Buffer::alignment != 0) return false;
    free_from = start + bytes;
  }
  return true;
}

}  // namespace

std::vector<AllocatorRow> time_allocators(Device device) {
  const std::vector<std::int64_t> sizes = request_sizes();
  const OwnedStream stream(device);
  Workspace workspace(device, {}, stream.get());
  const Buffer host_memory(Device::cpu(), DType::uint8, requests_a_round << 16U);
  std::pmr::monotonic_buffer_resource monotonic(host_memory.view().data, host_memory.view().bytes(),
                                                std::pmr::null_memory_resource());
  if (device.is_cuda()) keep_driver_pool(device);

  const auto from_workspace = [&](Places& places) {
    Workspace::Scope scope(workspace);
    for (std::size_t index = 0; index < places.size(); ++index) {
      places[index] = scope.allocate(DType::uint8, sizes[index]).view().data;
    }
  };
  const auto from_monotonic = [&](Places& places) {
    for (std::size_t index = 0; index < places.size(); ++index) {
      places[index] = monotonic.allocate(sizes[index], Buffer::alignment);
    }
    monotonic.release();
  };
  const auto from_system = [&](Places& places) {
    if (device.is_cuda()) return driver_pool_round(sizes, places, stream.get());
    for (std::size_t index = 0; index < places.size(); ++index) {
      if (posix_memalign(&places[index], Buffer::alignment, sizes[index]) != 0) places[index] = nullptr;
    }
    for (void* place : places) std::free(place);
  };
  const std::array<Contender, 3> contenders{
      {{"workspace", 2000, from_workspace},
       {"monotonic_buffer_resource", 2000, from_monotonic},
       {device.is_cuda() ? "cudaMallocAsync" : "posix_memalign", 20, from_system}}};

  // The contenders take turns, so that a change in the clock's speed meets them all.
  constexpr std::size_t warm_up = 4;
  constexpr std::size_t timed = 21;
  std::array<std::array<double, warm_up + timed>, contenders.size()> samples{};
  std::array<Places, contenders.size()> places{};
  for (std::size_t sample = 0; sample < warm_up + timed; ++sample) {
    for (std::size_t index = 0; index < contenders.size(); ++index) {
      const Contender& contender = contenders[index];
      const auto start = std::chrono::steady_clock::now();
      for (int round = 0; round < contender.rounds; ++round) contender.round(places[index]);
      const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
      samples[index][sample] = taken.count() / contender.rounds / requests_a_round;
      synchronize(device, stream.get());
    }
  }

  std::vector<AllocatorRow> rows;
  for (std::size_t index = 0; index < contenders.size(); ++index) {
    std::sort(samples[index].begin() + warm_up, samples[index].end());
    rows.push_back({contenders[index].name, samples[index][warm_up + (timed / 2)],
                    are_aligned_and_apart(places[index], sizes)});
  }
  return rows;
}

}  // namespace gradwire::cli::bench
