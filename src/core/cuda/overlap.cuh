#pragma once

// Hints that keep memory busy on Hopper and later GPUs. On older ones they do nothing.

#include <cstdint>

namespace gradwire::gpu {

/// Starts to fetch the aligned part of a range into the L2 cache.
__device__ inline void prefetch([[maybe_unused]] const void* data, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto skipped = static_cast<int>(-address % 16);
  if (bytes - skipped < 16) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + skipped),
               "r"((bytes - skipped) & ~15));
#endif
}

/// Lets a kernel that was launched with Grid::overlaps start, once all blocks of this one have said so or
/// ended.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// After this, all that the kernel before wrote can be read.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace gradwire::gpu
