#pragma once

#include "encode/faults.hpp"
#include "encode/layout.hpp"
#include "encode/step_size_policy.hpp"

namespace gradwire::native {

/// The type of CUDA's 64-bit atomics.
using Counter = unsigned long long;  // NOLINT(google-runtime-int)

struct Totals {
  Counter steps = 0;
  Counter skipped_steps = 0;
  Counter offered_elements = 0;
  Counter offered_words = 0;
  Counter entries = 0;
  Counter used_words = 0;
  Counter deferred_tiles = 0;
  Counter guard_clips = 0;
  double dropped_squares = 0;
};

/// How many times larger gradients and results are than what residuals and messages hold.
struct LossScale {
  float value = 1;
  float inverse = 1;
};

GRADWIRE_HD LossScale read(const LossScale* scale) { return scale != nullptr ? *scale : LossScale{}; }

/// A coder's memory, as its device addresses it. Everything that a step changes lies here, none on the host,
/// so a CUDA graph can replay the step.
struct CodecMemory {
  // Several coders may share these fields.
  SegmentHistory* histories = nullptr;
  float* residuals = nullptr;
  float* dropped = nullptr;  ///< Laid out like the residuals; null unless it is tracked.
  Totals* totals = nullptr;
  Faults* faults = nullptr;
  const LossScale* loss_scale = nullptr;  ///< May be null.
  const std::int64_t* resets =
      nullptr;  ///< On the host. It changes whenever histories may have become fresh.
  Method method;
  float dropped_weight = 1;        ///< How many times a result that NaN replaces counts as dropped.
  bool one_message_a_step = true;  ///< Otherwise the owner of the coders counts the steps.

  // These fields follow from the coder's layout.
  const Segment* segments = nullptr;
  const int* segment_of_tile = nullptr;
  const int* history_of_tile = nullptr;  ///< So that a tile's rule can be fetched beside its segment.
  std::int64_t message_words = 0;
  std::int64_t elements = 0;
  std::int64_t raw_elements = 0;
  std::int64_t capacity = 0;
  std::uint64_t layout_hash = 0;
};

/// Says who checks the headers of the messages that are decoded.
struct HeaderPolicy {
  bool checked_by_caller = false;
  /// For a caller that checks: a word on the device that, if it is not 0, makes all results NaN. It may be
  /// null.
  const Word* withhold = nullptr;

  [[nodiscard]] GRADWIRE_HD bool withholds() const { return withhold != nullptr && *withhold != 0; }
};

/// Counts a message, and gives its header.
GRADWIRE_HD MessageHeader begin_message(const CodecMemory& memory, Word flags) {
  Totals& totals = *memory.totals;
  const auto step_number = static_cast<Word>(totals.steps);
  totals.steps += memory.one_message_a_step ? 1 : 0;
  totals.offered_elements += memory.elements;
  totals.offered_words += memory.capacity;
  totals.entries += memory.raw_elements;
  return {magic, format_version, flags, step_number, memory.layout_hash};
}

}  // namespace gradwire::native
