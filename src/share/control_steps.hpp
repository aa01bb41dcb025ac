#pragma once

// The bookkeeping between a step's phases. It runs on the device, in stream order, so that the host never
// waits and a CUDA graph can replay it. The CPU and the GPU run the same functors.
//
// A step is called for each of its `rounds` and each index under `count`. A round sees all of the one before.

#include <array>
#include <chrono>
#include <variant>

#include "share/rollback_steps.hpp"

namespace gradwire {

enum class Phase : std::uint8_t { idle, encode, exchange, decode };

struct Traffic {
  std::int64_t bytes_sent = 0;
  std::int64_t in_node_bytes = 0;
  std::int64_t elements = 0;
};

struct Readings {
  std::int64_t last_mark = 0;
  std::array<std::int64_t, 4> nanoseconds{};  ///< By Phase.
  Traffic traffic;
};

struct SingleStep {
  static constexpr int rounds = 1;
  static constexpr int count = 1;
};

struct EndPhase : SingleStep {
  Readings* readings;
  Phase phase;
  Traffic traffic;

  GRADWIRE_HD void operator()(int /*round*/, int /*index*/) const {
    std::int64_t now = 0;
#ifdef __CUDA_ARCH__
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
#else
    now = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
    readings->nanoseconds[static_cast<int>(phase)] += now - readings->last_mark;
    readings->last_mark = now;
    readings->traffic.bytes_sent += traffic.bytes_sent;
    readings->traffic.in_node_bytes += traffic.in_node_bytes;
    readings->traffic.elements += traffic.elements;
  }
};

struct ReadLossScale : SingleStep {
  Verdict* verdict;
  const float* loss_scale;

  GRADWIRE_HD void operator()(int /*round*/, int /*index*/) const {
    const float factor = *loss_scale;
    const bool usable = native::is_step(factor);
    verdict->loss_scale = usable ? native::LossScale{factor, 1 / factor} : native::LossScale{};
    verdict->not_finite = usable ? 0 : 1;
  }
};

/// If the bucket was not finite, tells the segment states that `marked` lists that a blow-up may lie in their
/// residuals. A Sharer's totals count no skipped steps, so any other count says that.
struct CloseBucket {
  static constexpr int rounds = 2;
  int count;  ///< One more than are marked.
  const int* marked;
  native::SegmentState* states;
  Verdict* verdict;

  GRADWIRE_HD void operator()(int round, int index) const {
    if (round == 0 && index > 0 && verdict->not_finite != 0) states[marked[index - 1]].skipped_steps = 1;
    if (round == 1 && index == 0) {
      verdict->step_not_finite |= verdict->not_finite;
      verdict->not_finite = 0;
      verdict->disagreed = 0;
    }
  }
};

struct CloseStep : SingleStep {
  Verdict* verdict;
  native::Totals* totals;

  GRADWIRE_HD void operator()(int /*round*/, int /*index*/) const {
    ++totals->steps;
    if (verdict->step_not_finite == 0) return;
    verdict->step_not_finite = 0;
    ++verdict->skipped_steps;
  }
};

/// Gives the other messages of a layout the first one's header, and all of them the bucket's verdict.
struct SpreadHeader {
  static constexpr int rounds = 2;
  int count;
  native::MessageHeader* const* headers;
  const Verdict* verdict;

  GRADWIRE_HD void operator()(int round, int index) const {
    if (round == 0 && index == 0 && verdict->not_finite != 0) headers[0]->flags |= native::not_finite_flag;
    if (round == 1 && index > 0) *headers[index] = *headers[0];
  }
};

/// Where a check of the peers' headers or stamps reports.
struct Findings {
  const int* ranks;
  Verdict* verdict;
  native::Faults* faults;

  GRADWIRE_HD void note(const native::HeaderVerdict& found, bool finite) const {
    if (found.fault != native::HeaderFault::none) verdict->disagreed = 1;
    if (found.fault != native::HeaderFault::none || !finite) verdict->not_finite = 1;
  }

  /// Tells the host of the first peer that `check` finds fault with, unless it has yet to hear of another.
  template <class Check>
  GRADWIRE_HD void report(int count, Check check) const {
    if (verdict->disagreed == 0 || faults->bad_header != 0) return;
    for (int index = 0; index < count; ++index) {
      const native::HeaderVerdict found = check(index);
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

/// Takes the headers of a group's messages into the bucket's verdict, and leaves them all alike, so that a
/// decoder needs to read only one. With `withholds` they then make it give NaN if the verdict says so.
struct MergeHeaders {
  static constexpr int rounds = 3;
  int count;
  native::MessageHeader* const* headers;
  std::uint64_t hash;
  bool withholds;
  Findings findings;

  GRADWIRE_HD void operator()(int round, int index) const {
    const auto check = [&](int peer) { return native::check_header(*headers[peer], *headers[0], hash); };
    if (round == 0) findings.note(check(index), (headers[index]->flags & native::not_finite_flag) == 0);
    if (round == 1 && index == 0) findings.report(count, check);
    if (round == 2) {
      const native::Word flags = withholds && findings.verdict->not_finite != 0 ? native::not_finite_flag : 0;
      *headers[index] = {native::magic, native::format_version, flags, 0, hash};
    }
  }
};

/// What float32 parts carry in place of a header: a whole number that names the bucket and the step. It is
/// negative if the bucket is not finite, and 0 if its sender has met a disagreement.
struct Stamp {
  std::uint64_t hash;
  const native::Totals* totals;

  [[nodiscard]] GRADWIRE_HD std::uint64_t number() const { return 1 + ((hash + totals->steps) % (1U << 23)); }
};

struct PostStamps {
  static constexpr int rounds = 1;
  int count;
  float* const* places;
  int only;  ///< If not -1, the other places get 0.
  Stamp stamp;
  const Verdict* verdict;

  GRADWIRE_HD void operator()(int /*round*/, int index) const {
    const auto number = static_cast<float>(stamp.number());
    const bool blank = verdict->disagreed != 0 || (only >= 0 && index != only);
    *places[index] = blank ? 0 : std::copysign(number, verdict->not_finite != 0 ? -1.0F : 1.0F);
  }
};

struct CheckStamps {
  static constexpr int rounds = 2;
  int count;
  float* const* places;
  Stamp stamp;
  Findings findings;

  GRADWIRE_HD void operator()(int round, int index) const {
    const auto check = [&](int peer) {
      const auto found = static_cast<std::uint64_t>(std::fmin(std::fabs(*places[peer]), 0x1p24F));
      return found == stamp.number()
                 ? native::HeaderVerdict{}
                 : native::HeaderVerdict{native::HeaderFault::layout, stamp.number(), found};
    };
    if (round == 0) findings.note(check(index), *places[index] > 0);
    if (round == 1 && index == 0) findings.report(count, check);
  }
};

using ControlStep = std::variant<EndPhase, ReadLossScale, ReportFactors, PlanBlends, CloseBucket, CloseStep,
                                 SpreadHeader, MergeHeaders, PostStamps, CheckStamps>;

}  // namespace gradwire
