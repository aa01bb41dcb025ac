#include "cli/bench/linalg/rig.hpp"

#include <algorithm>
#include <random>

namespace gradwire::cli::bench {
namespace {

int set_count(Device device) { return device.is_cuda() ? 4 : 1; }

std::vector<float> uniform(std::int64_t count, float low, float high, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  // Midpoints of 2^22 steps, which float32 holds exactly, and so never a bound or 0.
  for (float& value : values)
    value = low + ((high - low) * (static_cast<float>(random() >> 10) + 0.5F) * 0x1p-22F);
  return values;
}

}  // namespace

LinalgRig::LinalgRig(Machine& machine, std::int64_t order)
    : machine_(machine),
      order_(order),
      context_(machine.device(), machine.stream()),
      a_(uniform(order * order, -1, 1, 1)),
      b_(uniform(order * order, 1, 2, 2)) {
  const auto place = [&](const std::vector<float>& values) {
    buffers_.push_back(Buffer::copy_of(view_of(values), machine.device()));
    return linalg::matrix_of(buffers_.back().view(), order, order, linalg::Layout::column_major);
  };
  while (std::ssize(sets_) < set_count(machine.device())) sets_.push_back({place(a_), place(b_), place(a_)});
}

std::int64_t LinalgRig::required_bytes(Device device, std::int64_t order) {
  // The solvers' scratch, on both sides of the comparison, is most of it.
  return ((3 * set_count(device)) + 16) * order * order * static_cast<std::int64_t>(sizeof(float));
}

LinalgRig::Times LinalgRig::time_short(const Call& call, const Call& baseline) {
  return time(machine_.device().is_cuda() ? 16 : 1, call, baseline, [](const Set&) {});
}

LinalgRig::Times LinalgRig::time_long(const Call& call, const Call& baseline, const Call& reset) {
  return time(1, call, baseline, reset);
}

// The two take turns, so that a change of clock speed meets both. The first sample of each is a warm-up.
LinalgRig::Times LinalgRig::time(int batch, const Call& call, const Call& baseline, const Call& reset) {
  const int samples = machine_.device().is_cuda() ? 9 : 3;
  int turn = 0;
  const std::vector<double> times = machine_.time(
      2 * (samples + 1), [&](bool) { reset(first_set()); },
      [&] {
        const Call& next = turn++ % 2 == 0 ? call : baseline;
        for (int index = 0; index < batch; ++index) next(sets_[index % sets_.size()]);
      });
  const auto median = [&](int first) {
    std::vector<double> own;
    for (int sample = 1; sample <= samples; ++sample) own.push_back(times[first + (2 * sample)]);
    std::ranges::sort(own);
    return own[samples / 2] / batch;
  };
  return {median(0), median(1)};
}

}  // namespace gradwire::cli::bench
