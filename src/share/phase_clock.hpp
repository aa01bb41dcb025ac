#pragma once

#include <array>
#include <cstdint>

#include "core/floats.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire {

enum class Phase : std::uint8_t { idle, encode, exchange, decode };

struct PhaseTimes {
  std::int64_t last_mark = 0;
  std::array<std::int64_t, 4> nanoseconds{};  ///< By Phase.
  std::int64_t steps = 0;

  GRADWIRE_HD void end(Phase phase, std::int64_t now) {
    nanoseconds[static_cast<int>(phase)] += now - last_mark;
    last_mark = now;
    if (phase == Phase::decode) ++steps;
  }
  [[nodiscard]] double seconds(Phase phase) const {
    return 1e-9 * static_cast<double>(nanoseconds[static_cast<int>(phase)]);
  }
};

/// Times the phases of steps in the device's own memory, so that it needs no wait and counts a graph's
/// replays.
class PhaseClock {
 public:
  explicit PhaseClock(Device device);

  /// In stream order.
  void end(Phase phase, Stream stream);
  /// Waits for the stream.
  [[nodiscard]] PhaseTimes read(Stream stream) const;

 private:
  Buffer times_;
};

namespace gpu {
void end_phase(Device device, PhaseTimes* times, Phase phase, Stream stream);
}

}  // namespace gradwire
