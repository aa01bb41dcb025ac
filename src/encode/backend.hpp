#pragma once

#include <memory>
#include <span>

#include "encode/faults.hpp"
#include "encode/layout.hpp"
#include "encode/step_policy.hpp"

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

/// By which gradients and results are larger than what residuals and messages hold.
struct LossScale {
  float factor = 1;
  float inverse = 1;
};

GRADWIRE_HD LossScale read(const LossScale* scale) { return scale != nullptr ? *scale : LossScale{}; }

/// A coder's memory, as its device addresses it. Everything that a step changes lies here, none on the host,
/// so a CUDA graph can replay the step.
struct CodecMemory {
  // What several coders may share.
  SegmentState* states = nullptr;
  float* residuals = nullptr;
  float* dropped = nullptr;  ///< Laid out like the residuals; null unless it is tracked.
  Totals* totals = nullptr;
  Faults* faults = nullptr;
  const LossScale* loss_scale = nullptr;  ///< May be null.
  const std::int64_t* resets = nullptr;   ///< On the host. It changes whenever states may have become fresh.
  Method method;
  float dropped_weight = 1;  ///< How many times a result that NaN replaces counts as dropped.
  bool counts_steps = true;  ///< Otherwise a step has several messages, and their owner counts it.

  // What follows from its layout.
  const Segment* segments = nullptr;
  const int* segment_of_tile = nullptr;
  const int* state_of_tile = nullptr;  ///< So that a tile's plan can be fetched beside its segment.
  std::int64_t message_words = 0;
  std::int64_t elements = 0;
  std::int64_t raw_elements = 0;
  std::int64_t capacity = 0;
  std::uint64_t layout_hash = 0;
};

/// Counts a message, and gives its header.
GRADWIRE_HD MessageHeader begin_message(const CodecMemory& memory, Word flags) {
  Totals& totals = *memory.totals;
  const auto step_number = static_cast<Word>(totals.steps);
  totals.steps += memory.counts_steps ? 1 : 0;
  totals.offered_elements += memory.elements;
  totals.offered_words += memory.capacity;
  totals.entries += memory.raw_elements;
  return {magic, format_version, flags, step_number, memory.layout_hash};
}

/// The work of a Coder on one kind of device. Arguments have been checked.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void encode(std::span<const ConstView> gradients, Word* message, Stream stream) = 0;
  virtual void decode(const Word* messages, int count, std::span<const View> results, float scale,
                      Stream stream) = 0;
};

// `layout` must outlive the back end.
std::unique_ptr<Backend> make_cpu_backend(const Layout& layout, const CodecMemory& memory, Simd simd,
                                          int threads);
std::unique_ptr<Backend> make_cuda_backend(const Layout& layout, const CodecMemory& memory, Device device);

/// Adds the squares of float32 `values` to `total`, both on one GPU.
void add_squares_on_gpu(ConstView values, double* total, Stream stream);

}  // namespace gradwire::native
