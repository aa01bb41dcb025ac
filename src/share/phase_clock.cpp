#include "share/phase_clock.hpp"

#include <chrono>

namespace gradwire {

PhaseClock::PhaseClock(Device device) : times_(Buffer::zeros(device, DType::uint8, sizeof(PhaseTimes))) {}

void PhaseClock::end(Phase phase, Stream stream) {
  const View view = times_.view();
  auto* times = static_cast<PhaseTimes*>(view.data);
  if (view.device.is_cuda()) {
    gpu::end_phase(view.device, times, phase, stream);
  } else {
    times->end(phase, std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
  }
}

PhaseTimes PhaseClock::read(Stream stream) const {
  PhaseTimes times;
  copy(times_.view(), {&times, sizeof times, DType::uint8}, stream);
  synchronize(times_.view().device, stream);
  return times;
}

}  // namespace gradwire
