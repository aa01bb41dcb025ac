#include "share/budget/timing.hpp"

#include <algorithm>
#include <chrono>

#include "comm/agreement.hpp"
#include "memory/records.hpp"
#include "share/plan/traffic.hpp"

namespace gradwire::budget {
namespace {

/// The totals at the end of a step.
struct Entry {
  Readings marks;
  Readings phases;
};

double seconds_between(const Readings& before, const Readings& after, Phase phase) {
  const auto index = static_cast<int>(phase);
  return 1e-9 * static_cast<double>(after.nanoseconds[index] - before.nanoseconds[index]);
}

StepTiming timing_between(const Entry& before, const Entry& after) {
  const auto marked = [&](Phase phase) { return seconds_between(before.marks, after.marks, phase); };
  const auto spent = [&](Phase phase) { return seconds_between(before.phases, after.phases, phase); };
  return {.period = marked(Phase::idle) + marked(Phase::encode) + marked(Phase::exchange),
          .overlap = marked(Phase::encode),
          .exposed = marked(Phase::exchange),
          .codec = spent(Phase::encode) + spent(Phase::decode),
          .link = spent(Phase::exchange)};
}

/// Collective. The least of a few tries, each as the rank that came last saw it.
double time_all_reduce(Transport& transport, View data, Stream stream) {
  constexpr int tries = 3;
  double least = INFINITY;
  for (int attempt = 0; attempt < tries; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    transport.all_reduce(data, stream);
    transport.synchronize(stream);
    least = std::min(least, Seconds(std::chrono::steady_clock::now() - start).count());
  }
  return std::ranges::min(comm::gather_records(transport, least));
}

}  // namespace

StepClock::StepClock(Device device, const PhaseTimer& timer)
    : device_(device),
      timer_(timer),
      marks_(place_records(std::vector<Readings>(1), device)),
      log_(place_records(std::vector<Entry>(steps), device)) {}

void StepClock::mark(Phase ended, Stream stream) const {
  launch_op(device_, EndPhase{{}, records_in<Readings>(marks_), ended, {}}, stream);
}

void StepClock::results(int step, Stream stream) const {
  mark(Phase::exchange, stream);
  constexpr std::int64_t bytes = sizeof(Readings);
  copy(marks_.view(), log_.view().slice(2 * bytes * step, bytes), stream);
  copy(timer_.readings(), log_.view().slice((2 * bytes * step) + bytes, bytes), stream);
}

std::vector<StepTiming> StepClock::read(Transport& transport, Stream stream) const {
  const std::vector<Entry> log = fetch_records<Entry>(log_, stream);
  std::vector<StepTiming> timings;
  for (int step = 1; step < steps; ++step) timings.push_back(timing_between(log[step - 1], log[step]));
  return one_of_each_step(transport, timings, std::less{});
}

std::vector<StepTiming> one_of_each_step(Transport& transport, std::vector<StepTiming> steps,
                                         const std::function<bool(double, double)>& prefers) {
  const std::vector<StepTiming> all = comm::gather_records(transport, steps);
  for (std::size_t index = 0; index < all.size(); ++index) {
    StepTiming& kept = steps[index % steps.size()];
    if (index < steps.size() || prefers(all[index].exposed, kept.exposed)) kept = all[index];
  }
  return steps;
}

double measure_link(Transport& transport, std::int64_t most_bytes) {
  constexpr std::int64_t first_floats = 1 << 16;
  constexpr std::int64_t most_floats = 1 << 22;
  constexpr double long_enough = 0.01;
  if (transport.ranks() == 1) return 0;
  const std::int64_t last =
      std::clamp<std::int64_t>(most_bytes / std::int64_t{sizeof(float)}, 1, most_floats);
  Buffer zeros;
  comm::succeed_or_fail_together(transport, [&] {
    zeros = Buffer::zeros(transport.device(), DType::float32, last);
    transport.reserve(zeros.view().bytes());
  });
  const OwnedStream stream(transport.device());
  for (std::int64_t floats = std::min(first_floats, last);; floats = std::min(4 * floats, last)) {
    const double seconds = time_all_reduce(transport, zeros.view().slice(0, floats), stream.get());
    if (seconds >= long_enough || floats == last) {
      return seconds / static_cast<double>(ring_bytes(floats, transport.ranks()));
    }
  }
}

}  // namespace gradwire::budget
