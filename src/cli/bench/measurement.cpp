#include "cli/bench/measurement.hpp"

#include <algorithm>

#include "gradwire/error.hpp"

namespace gradwire::cli::bench {

double median_ms(Machine& machine, std::int64_t elements, const Machine::Prepare& prepare,
                 const Machine::Work& work) {
  const bool slow = elements > std::int64_t{1} << (machine.device().is_cuda() ? 28 : 22);
  const int warm_up = slow ? 2 : 5;
  const int timed = slow ? 5 : 21;
  std::vector<double> times = machine.time(warm_up + timed, prepare, work);
  std::sort(times.begin() + warm_up, times.end());
  return times[warm_up + (timed / 2)];
}

double add_ms(Machine& machine, View sums, ConstView gradient) {
  zero(sums, machine.stream());
  return median_ms(machine, sums.size, [](bool) {}, [&] { machine.add(sums, gradient); });
}

double fill_ms(Machine& machine, View target) {
  return median_ms(machine, target.size, [](bool) {}, [&] { machine.fill(target); });
}

bool holds(const std::function<bool()>& check) {
  try {
    return check();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::bad_message && error.code() != ErrorCode::mismatch) throw;
    return false;
  }
}

std::shared_future<std::optional<Contents>> inspect_later(Machine& machine, ConstView message,
                                                          std::function<bool(ConstView, Contents&)> inspect) {
  synchronize(machine.device(), machine.stream());
  auto task = [host = Buffer::copy_of(message, Device::cpu()), inspect = std::move(inspect)]() mutable {
    const Buffer bytes = std::move(host);  // The future would keep it.
    Contents contents;
    const bool right = holds([&] { return inspect(bytes.view(), contents); });
    return right ? std::optional(contents) : std::nullopt;
  };
  return std::async(machine.device().is_cuda() ? std::launch::async : std::launch::deferred, std::move(task));
}

double choice_bits(double part, double whole) {
  if (part <= 0 || part >= whole) return 0;
  return (part * std::log2(whole / part)) + ((whole - part) * std::log2(whole / (whole - part)));
}

}  // namespace gradwire::cli::bench
