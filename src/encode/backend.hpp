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
  Counter entries = 0;
  Counter used_words = 0;
  Counter deferred_tiles = 0;
  Counter guard_clips = 0;
  double dropped_squares = 0;
};

/// A codec's memory, as its device addresses it. Everything that a step changes lies here, none on the host,
/// so a CUDA graph can replay the step.
struct CodecMemory {
  const Segment* segments = nullptr;
  const int* segment_of_tile = nullptr;
  SegmentState* states = nullptr;
  float* residuals = nullptr;
  float* dropped = nullptr;  ///< Laid out like the residuals; null unless it is tracked.
  Totals* totals = nullptr;
  Faults* faults = nullptr;
  std::int64_t message_words = 0;
  std::uint64_t layout_hash = 0;
  Method method;
};

/// The work of Codec on one kind of device. Arguments have been checked.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void encode(std::span<const ConstView> gradients, Word* message, Stream stream) = 0;
  virtual void decode(const Word* messages, int count, std::span<const View> results, float scale,
                      Stream stream) = 0;
  /// The sum of the squared residuals. Waits for the stream.
  virtual double residual_squares(Stream stream) = 0;
};

// `layout` must outlive the back end.
std::unique_ptr<Backend> make_cpu_backend(const Layout& layout, const CodecMemory& memory, Simd simd,
                                          int threads);
std::unique_ptr<Backend> make_cuda_backend(const Layout& layout, const CodecMemory& memory, Device device);

}  // namespace gradwire::native
