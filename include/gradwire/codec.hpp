#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradwire/view.hpp"

namespace gradwire {

struct TensorSpec {
  std::string name;  ///< Unique among the tensors of a codec.
  std::int64_t elements = 0;
  DType dtype = DType::float32;  ///< Of its gradient: float32, float16 or bfloat16.
};

inline constexpr double min_bits = 0.02;
inline constexpr double max_bits = 8;

struct CodecOptions {
  /// The budget per element, headers and padding included. Small tensors get more: one of at most 1,024
  /// elements travels as float32, and any other has at least 1 KB.
  double bits = 1.0;
  bool guard = true;           ///< Clip a residual that a spike, or a fall in scale, has left far too large.
  bool track_dropped = false;  ///< Keep what is dropped, at 4 bytes an element; see Codec::dropped.
  int threads = 0;             ///< On the CPU. 0 is OpenMP's default.
  std::optional<Simd> simd;    ///< On the CPU. By default best_simd(). Messages do not depend on it.
};

/// Totals since construction, except residual_norm.
struct CodecStats {
  std::int64_t steps = 0;           ///< Calls of encode.
  std::int64_t skipped_steps = 0;   ///< Calls of decode that gave NaN because a gradient was not finite.
  std::int64_t deferred_tiles = 0;  ///< Tiles that did not fit, and waited in the residual.
  std::int64_t guard_clips = 0;     ///< Times that the guard acted on a segment.
  double density = 0;               ///< The share of elements sent.
  double slot_fill = 0;             ///< The share of the slots' room for tiles that was used.
  double dropped_norm = 0;          ///< Root of the sum of squares of all that was clipped from residuals.
  double residual_norm = 0;         ///< L2 norm of the residuals now.
};

/// One rank's native encoder and decoder for a list of tensors. It owns their float32 residuals.
///
/// encode and decode are ordered by their stream, never wait for the GPU, allocate nothing, and can be
/// captured in a CUDA graph. Calls on one codec must not overlap. Tensors need only their type's alignment;
/// messages are uint8 views aligned to 16 bytes.
class Codec {
 public:
  Codec(Device device, std::vector<TensorSpec> tensors, const CodecOptions& options = {});
  Codec(Codec&&) noexcept;
  Codec& operator=(Codec&&) noexcept;
  ~Codec();

  /// The size of every message: a multiple of 16 that follows from the lengths and the budget alone.
  [[nodiscard]] std::int64_t message_bytes() const;
  [[nodiscard]] const std::vector<TensorSpec>& tensors() const;

  /// Adds the gradients to the residuals, and moves what the budget allows from there into `message`.
  /// An element that is inf, NaN, or 2^127 or more in size is left out, and marks the message as not finite.
  void encode(std::span<const ConstView> gradients, View message, Stream stream);

  /// Sets `results` to `scale` times the sum of the messages, which lie end to end in the order of their
  /// ranks. Results may be of any of the three gradient types. All are NaN if a message is marked as not
  /// finite, or if the messages disagree on version, layout or step; check() then reports the disagreement.
  void decode(ConstView messages, std::span<const View> results, float scale, Stream stream);

  /// Throws, once, what a finished decode found wrong with its messages. It does not wait. encode, decode and
  /// stats call it first, and on the CPU decode also calls it last.
  void check();

  /// What tensor `index` still owes. Valid as long as the codec, and ordered by the stream of encode.
  [[nodiscard]] ConstView residual(std::size_t index) const;

  /// The sum of what was clipped from the residual of tensor `index`, and of the results that NaN replaced.
  /// Needs track_dropped.
  [[nodiscard]] ConstView dropped(std::size_t index) const;

  /// Waits for `stream`.
  [[nodiscard]] CodecStats stats(Stream stream);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire
