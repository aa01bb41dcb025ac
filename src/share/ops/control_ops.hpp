#pragma once

// The bookkeeping between a step's phases. It runs on the device, in stream order, so that the host never
// waits and a CUDA graph can replay it. The CPU and the GPU run the same functors.
//
// An operation is called for each of its `sweeps` and each index under `count`. A sweep sees all of the one
// before.

#include <array>
#include <chrono>
#include <variant>

#include "share/ops/blend_ops.hpp"

namespace gradwire {

enum class Phase : std::uint8_t { idle, encode, exchange, decode };

struct Traffic {
  std::int64_t bytes_sent = 0;
  std::int64_t in_node_bytes = 0;
  std::int64_t elements = 0;
};

struct Readings {
  std::int64_t last_time = 0;
  std::array<std::int64_t, 4> nanoseconds{};  ///< By Phase.
  Traffic traffic;
};

struct SingleThreadOp {
  static constexpr int sweeps = 1;
  static constexpr int count = 1;
};

struct EndPhase : SingleThreadOp {
  Readings* readings;
  Phase phase;
  Traffic traffic;

  GRADWIRE_HD void operator()(int /*sweep*/, int /*index*/) const {
    std::int64_t now = 0;
#ifdef __CUDA_ARCH__
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
#else
    now = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
    readings->nanoseconds[static_cast<int>(phase)] += now - readings->last_time;
    readings->last_time = now;
    readings->traffic.bytes_sent += traffic.bytes_sent;
    readings->traffic.in_node_bytes += traffic.in_node_bytes;
    readings->traffic.elements += traffic.elements;
  }
};

struct ReadLossScale : SingleThreadOp {
  StepStatus* status;
  const float* loss_scale;

  GRADWIRE_HD void operator()(int /*sweep*/, int /*index*/) const {
    const float scale = *loss_scale;
    const bool usable = native::is_step_size(scale);
    status->loss_scale = usable ? native::LossScale{scale, 1 / scale} : native::LossScale{};
    status->not_finite = usable ? 0 : 1;
  }
};

/// Passes the bucket's status on to the step, and to the segments of its tensors: if it was not finite, a
/// blow-up may lie in their residuals.
struct EndBucket {
  static constexpr int sweeps = 2;
  int count;
  const std::int32_t* tensors;
  const int* history_starts;
  native::SegmentHistory* histories;
  StepStatus* status;

  GRADWIRE_HD void operator()(int sweep, int index) const {
    if (sweep == 0 && status->not_finite != 0) {
      const int tensor = tensors[index];
      for (int at = history_starts[tensor]; at < history_starts[tensor + 1]; ++at)
        histories[at].note_skipped_step();
    }
    if (sweep == 1 && index == 0) {
      status->step_not_finite |= status->not_finite;
      status->not_finite = 0;
      status->disagreed = 0;
      status->shaping_steps = 0;
    }
  }
};

/// Counts the step, and clears its status.
struct EndStep : SingleThreadOp {
  StepStatus* status;
  native::Totals* totals;  ///< It is null for a step that was abandoned, which does not count.

  GRADWIRE_HD void operator()(int /*sweep*/, int /*index*/) const {
    if (totals != nullptr) {
      ++totals->steps;
      status->skipped_steps += status->step_not_finite;
    }
    *status = {.skipped_steps = status->skipped_steps, .loss_scale = status->loss_scale};
  }
};

/// A header's flags hold StepStatus::shaping_steps from this bit on.
inline constexpr int shaping_shift = 16;

/// Completes the headers of the messages that this rank sends. The encoder writes only the first, and knows
/// only of the values that it saw.
struct WriteHeaders {
  static constexpr int sweeps = 2;
  int count;
  native::MessageHeader* const* headers;
  const StepStatus* status;

  GRADWIRE_HD void operator()(int sweep, int index) const {
    if (sweep == 0 && index == 0) {
      headers[0]->flags |=
          (status->shaping_steps << shaping_shift) | (status->not_finite != 0 ? native::not_finite_flag : 0);
    }
    if (sweep == 1 && index > 0) *headers[index] = *headers[0];
  }
};

/// Where a check of the peers' headers or stamps reports.
struct FaultSink {
  const int* ranks;
  StepStatus* status;
  native::Faults* faults;

  GRADWIRE_HD void note(const native::HeaderCheck& found, bool finite) const {
    if (found.fault != native::HeaderFault::none) status->disagreed = 1;
    if (found.fault != native::HeaderFault::none || !finite) status->not_finite = 1;
  }

  /// Tells the host of the first peer that fails `check`, unless an earlier fault is still unread.
  template <class Check>
  GRADWIRE_HD void report(int count, Check check) const {
    if (status->disagreed == 0 || faults->bad_header != 0) return;
    for (int index = 0; index < count; ++index) {
      const native::HeaderCheck found = check(index);
      if (found.fault == native::HeaderFault::none) continue;
      faults->header = found;
#ifdef __CUDA_ARCH__
      __threadfence_system();
#endif
      faults->bad_header = ranks[index] + 1;
      return;
    }
  }
};

/// Takes the headers of a group's messages into the bucket's status.
struct CheckHeaders {
  static constexpr int sweeps = 2;
  int count;
  const native::MessageHeader* const* headers;
  std::uint64_t hash;
  FaultSink sink;

  GRADWIRE_HD void operator()(int sweep, int index) const {
    const auto check = [&](int peer) {
      const native::HeaderCheck found = native::check_header(*headers[peer], *headers[0], hash);
      const bool apart = (headers[peer]->flags ^ headers[0]->flags) >> shaping_shift != 0;
      return found.fault == native::HeaderFault::none && apart
                 ? native::HeaderCheck{native::HeaderFault::shaping}
                 : found;
    };
    if (sweep == 0) sink.note(check(index), (headers[index]->flags & native::not_finite_flag) == 0);
    if (sweep == 1 && index == 0) sink.report(count, check);
  }
};

/// What float32 data carries in place of a header: a whole number that names the bucket and the step. It is
/// negative if the bucket is not finite, and 0 if its sender has met a disagreement.
struct Stamp {
  std::uint64_t hash;
  const native::Totals* totals;
  const StepStatus* status;

  [[nodiscard]] GRADWIRE_HD std::uint64_t number() const {
    return 1 + ((hash + totals->steps + status->shaping_steps) % (1U << 23));
  }
};

struct WriteStamps {
  static constexpr int sweeps = 1;
  int count;
  float* const* places;
  int only;  ///< If not -1, the other places get 0.
  Stamp stamp;
  const StepStatus* status;

  GRADWIRE_HD void operator()(int /*sweep*/, int index) const {
    const auto number = static_cast<float>(stamp.number());
    const bool blank = status->disagreed != 0 || (only >= 0 && index != only);
    *places[index] = blank ? 0 : std::copysign(number, status->not_finite != 0 ? -1.0F : 1.0F);
  }
};

struct CheckStamps {
  static constexpr int sweeps = 2;
  int count;
  float* const* places;
  Stamp stamp;
  FaultSink sink;

  GRADWIRE_HD void operator()(int sweep, int index) const {
    const auto check = [&](int peer) {
      const auto found = static_cast<std::uint64_t>(std::fmin(std::fabs(*places[peer]), 0x1p24F));
      return found == stamp.number()
                 ? native::HeaderCheck{}
                 : native::HeaderCheck{native::HeaderFault::layout, stamp.number(), found};
    };
    if (sweep == 0) sink.note(check(index), *places[index] > 0);
    if (sweep == 1 && index == 0) sink.report(count, check);
  }
};

using ControlOp = std::variant<EndPhase, ReadLossScale, ReportFactors, ChooseBlends, EndBucket, EndStep,
                               WriteHeaders, CheckHeaders, WriteStamps, CheckStamps>;

}  // namespace gradwire
