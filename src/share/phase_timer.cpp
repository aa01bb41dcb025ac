#include "share/phase_timer.hpp"

#include "memory/records.hpp"
#include "share/plan/traffic.hpp"

namespace gradwire {

PhaseTimer::PhaseTimer(Device device)
    : device_(device), readings_(place_records(std::vector<Readings>(1), device)) {
  if (device.is_cuda()) gpu::preload_ops(device);
}

const char* PhaseTimer::trace_name(Phase phase) {
  constexpr std::array names{"gradwire idle", "gradwire encode", "gradwire exchange", "gradwire decode"};
  return names[static_cast<int>(phase)];
}

void PhaseTimer::end(Phase phase, Traffic traffic, Stream stream) {
  launch_op(device_, EndPhase{{}, records_in<Readings>(readings_), phase, traffic}, stream);
}

void PhaseTimer::end_group(int ranks, Stream stream) {
  earlier_dense_bytes_ = read(ranks, stream).dense_bytes;
  earlier_elements_ = fetch_records<Readings>(readings_, stream).front().traffic.elements;
}

SharerStats PhaseTimer::read(int ranks, Stream stream) const {
  const Readings readings = fetch_records<Readings>(readings_, stream).front();
  const auto seconds = [&](Phase phase) {
    return 1e-9 * static_cast<double>(readings.nanoseconds[static_cast<int>(phase)]);
  };
  return {
      .bytes_sent = readings.traffic.bytes_sent,
      .in_node_bytes = readings.traffic.in_node_bytes,
      .dense_bytes = earlier_dense_bytes_ + ring_bytes(readings.traffic.elements - earlier_elements_, ranks),
      .encode_seconds = seconds(Phase::encode),
      .exchange_seconds = seconds(Phase::exchange),
      .decode_seconds = seconds(Phase::decode)};
}

}  // namespace gradwire
