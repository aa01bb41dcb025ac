#pragma once

#include <atomic>
#include <cstdint>

namespace gradwire::test {

/// The allocations of GPU memory that are not yet freed, in a program that links gpu_counter.cpp. The
/// driver's own figure would count other processes too.
inline std::atomic<std::int64_t> live_gpu_allocations{0};

}  // namespace gradwire::test
