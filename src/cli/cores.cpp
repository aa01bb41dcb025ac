#include "cli/cores.hpp"

#include <sched.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <limits>
#include <thread>

#include "cli/environment.hpp"

namespace gradwire::cli {
namespace {

/// In CPUs, from cgroup v2. The file starts with "max" where there is no limit.
double cpu_quota() {
  double quota = 0;
  double period = 0;
  std::ifstream file("/sys/fs/cgroup/cpu.max");
  return file >> quota >> period ? quota / period : std::numeric_limits<double>::infinity();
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

int thread_share(const std::string& mine, std::span<const std::string> host) {
  // The variable may list counts for nested levels, of which the first is ours.
  const std::string wanted = environment("OMP_NUM_THREADS");
  int threads = 0;
  std::from_chars(wanted.data(), wanted.data() + wanted.size(), threads);
  if (threads > 0) return threads;

  double share = 0;
  for (std::size_t cpu = 0; cpu < mine.size(); ++cpu) {
    const auto may_use = [cpu](const std::string& cpus) { return cpu < cpus.size() && cpus[cpu] == '1'; };
    if (may_use(mine)) share += 1.0 / static_cast<double>(std::ranges::count_if(host, may_use));
  }
  share = std::min(share, cpu_quota() / static_cast<double>(host.size()));
  constexpr double rounding_slack = 1e-6;
  return std::max(1, static_cast<int>(share + rounding_slack));
}

}  // namespace gradwire::cli
