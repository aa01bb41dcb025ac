#pragma once

// The cores and memory that this process may use.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "gradwire/device.hpp"

namespace gradwire::cli {

/// One character for each CPU of this host: '1' where this process may run, else '0'.
[[nodiscard]] std::string allowed_cpus();

/// The cores of a process that may run on `mine`, where `host` holds the allowed CPUs of every rank on its
/// host. Each CPU is split among the ranks that may use it, and so is a container's CPU quota. Rounded down.
[[nodiscard]] int core_share(const std::string& mine, std::span<const std::string> host);

/// OMP_NUM_THREADS, or else `cores`, and at least 1.
[[nodiscard]] int threads_for(int cores);

[[nodiscard]] std::string cpu_model();

/// Within a container's limit.
[[nodiscard]] std::int64_t free_host_bytes();

/// Throws unless `needed` bytes are free. `who_needs` is like "5 elements need". Ask before touching host
/// memory: Linux grants more than it has, and later ends the process without a word.
void require_memory(std::string_view who_needs, double needed, Device device, std::int64_t free);

/// The same, for so many elements in host memory.
void require_host_memory(std::int64_t elements, double bytes_each);

/// Throws if a limit such as ulimit -v leaves OpenBLAS no room for a buffer. It would try for ever to map
/// one: in each thread that it starts when it is loaded, and in the first call.
void require_room_for_blas();

}  // namespace gradwire::cli
