#pragma once

#include <span>
#include <string>

namespace gradwire::cli {

/// One character for each CPU of this host: '1' where this process may run, else '0'.
[[nodiscard]] std::string allowed_cpus();

/// The threads for a process that may run on `mine`, where `host` holds the allowed CPUs of every rank on its
/// host. Each CPU is split among the ranks that may use it, and so is a container's CPU quota. At least 1.
/// OMP_NUM_THREADS overrides all this.
[[nodiscard]] int thread_share(const std::string& mine, std::span<const std::string> host);

}  // namespace gradwire::cli
