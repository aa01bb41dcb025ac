#pragma once

#include "share/budget/choice.hpp"
#include "share/phase_timer.hpp"

// The measurements that auto_bits chooses by.
namespace gradwire::budget {

/// Times a few steps in a row. It does so in stream order and in the device's memory, so they need no wait.
class StepClock {
 public:
  /// The first only sets the clock.
  static constexpr int steps = 6;

  /// The timer must outlive it.
  StepClock(Device device, const PhaseTimer& timer);

  // These mark a step on the caller's stream.
  void first_gradients(Stream stream) const { mark(Phase::idle, stream); }
  void last_gradients(Stream stream) const { mark(Phase::encode, stream); }
  void early_results(Stream stream) const { mark(Phase::exchange, stream); }
  void results(int step, Stream stream) const;

  /// Collective. Waits for `stream`. Each step's times are those of the rank that waited least for its
  /// results, and so least for slower peers.
  [[nodiscard]] std::vector<StepTiming> read(Transport& transport, Stream stream) const;

 private:
  void mark(Phase ended, Stream stream) const;

  Device device_;
  const PhaseTimer& timer_;
  Buffer marks_;
  Buffer log_;
};

/// Collective. Times all-reduces of growing size, until one takes some milliseconds or has `most_bytes`.
/// Gives the seconds for each byte that a rank sends, alike on all ranks.
[[nodiscard]] double measure_link(Transport& transport, std::int64_t most_bytes);

/// Collective. For each step, the timing of the rank whose exposed time `prefers` puts first.
[[nodiscard]] std::vector<StepTiming> one_of_each_step(Transport& transport, std::vector<StepTiming> steps,
                                                       const std::function<bool(double, double)>& prefers);

}  // namespace gradwire::budget
