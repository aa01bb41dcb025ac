#include "cli/host.hpp"

#include <fmt/core.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <limits>
#include <thread>

#include "cli/environment.hpp"
#include "cli/units.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli {
namespace {

/// In CPUs, from cgroup v2. The file starts with "max" where there is no limit.
double cpu_quota() {
  double quota = 0;
  double period = 0;
  std::ifstream file("/sys/fs/cgroup/cpu.max");
  return file >> quota >> period ? quota / period : std::numeric_limits<double>::infinity();
}

/// What follows the colon on the first line of a file that starts with `key`, or nothing.
std::string field_of(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t start = line.find_first_not_of(": \t", key.size());
    if (line.starts_with(key) && start != std::string::npos) return line.substr(start);
  }
  return {};
}

}  // namespace

std::string allowed_cpus() {
  cpu_set_t set;
  std::string cpus;
  if (sched_getaffinity(0, sizeof set, &set) != 0)
    return cpus.assign(std::thread::hardware_concurrency(), '1');
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) cpus += CPU_ISSET(cpu, &set) ? '1' : '0';
  return cpus.erase(cpus.find_last_of('1') + 1);
}

int core_share(const std::string& mine, std::span<const std::string> host) {
  double share = 0;
  for (std::size_t cpu = 0; cpu < mine.size(); ++cpu) {
    const auto may_use = [cpu](const std::string& cpus) { return cpu < cpus.size() && cpus[cpu] == '1'; };
    if (may_use(mine)) share += 1.0 / static_cast<double>(std::ranges::count_if(host, may_use));
  }
  share = std::min(share, cpu_quota() / static_cast<double>(host.size()));
  constexpr double rounding_slack = 1e-6;
  return static_cast<int>(share + rounding_slack);
}

int threads_for(int cores) {
  // The variable may list counts for nested levels, of which the first is ours.
  const std::string wanted = environment("OMP_NUM_THREADS");
  int threads = 0;
  std::from_chars(wanted.data(), wanted.data() + wanted.size(), threads);
  return threads > 0 ? threads : std::max(1, cores);
}

std::string cpu_model() {
  const std::string model = field_of("/proc/cpuinfo", "model name");
  return model.empty() ? "CPU" : model;
}

std::int64_t free_host_bytes() {
  const std::string kibibytes = field_of("/proc/meminfo", "MemAvailable");
  const std::int64_t free =
      kibibytes.empty() ? std::numeric_limits<std::int64_t>::max() : std::stoll(kibibytes) * 1024;
  std::int64_t container_limit = 0;
  std::ifstream file("/sys/fs/cgroup/memory.max");
  return file >> container_limit ? std::min(free, container_limit) : free;
}

void require_memory(std::string_view who_needs, double needed, Device device, std::int64_t free) {
  if (needed <= static_cast<double>(free)) return;
  throw Error(ErrorCode::out_of_memory,
              fmt::format("out of memory: {} about {}, and {} has {} free", who_needs,
                          format_bytes(static_cast<std::int64_t>(std::min(needed, 0x1p62))), name_of(device),
                          format_bytes(free)));
}

void require_host_memory(std::int64_t elements, double bytes_each) {
  require_memory(fmt::format("{} elements need", elements), bytes_each * static_cast<double>(elements),
                 Device::cpu(), free_host_bytes());
}

void require_room_for_blas() {
  constexpr std::int64_t room = 192 << 20;  // A buffer has 128 MiB.
  void* const probe = mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (probe == MAP_FAILED) {
    throw Error(ErrorCode::out_of_memory,
                "out of memory: OpenBLAS maps 128 MiB for each thread; raise ulimit -v, or lower "
                "OPENBLAS_NUM_THREADS");
  }
  munmap(probe, room);
}

}  // namespace gradwire::cli
