#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradwire/view.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

struct TensorSpec {
  std::string name;  ///< Unique among the tensors of a codec.
  std::int64_t elements = 0;
  DType dtype = DType::float32;  ///< Its gradient's type: float32, float16 or bfloat16.
  /// Its sizes in the order of memory, slowest first, or none. A Sharer shapes its rounding by them.
  std::vector<std::int64_t> shape{};
};

inline constexpr double min_bits = 0.02;
inline constexpr double max_bits = 8;

/// With a fixed step a slot may be this large, and then never defers a tile.
inline constexpr double max_fixed_step_bits = 32;

enum class Rounding : std::uint8_t {
  nearest,      ///< Elements under half a step send nothing. For gradients.
  toward_zero,  ///< Elements under a whole step send nothing. With decay, for optimizer updates.
};

struct CodecOptions {
  /// The budget per element, headers and padding included. Small tensors get more: one of at most 1,024
  /// elements travels as float32, and any other has at least 1 KB.
  double bits = 1.0;
  /// Clip a residual that a spike, or a fall in scale, has left far too large. What is clipped is lost.
  bool guard = false;
  Rounding rounding = Rounding::nearest;
  /// The share of the residual that each step carries over, from 0 to 1. The rest is counted as dropped.
  double decay = 1;
  /// A fixed step size, from 2^-120 to 2^126, in place of one chosen to fit. `bits` then only sizes the
  /// slots, and the guard is off.
  std::optional<double> step_size{};
  bool track_dropped = false;  ///< Keep what is dropped, at 4 bytes an element; see Codec::dropped.
  int threads = 0;             ///< On the CPU. 0 is OpenMP's default.
  std::optional<Simd> simd{};  ///< On the CPU. By default best_simd(). Messages do not depend on it.
};

/// Totals since construction, except residual_norm.
struct CodecStats {
  std::int64_t steps = 0;           ///< Calls of encode.
  std::int64_t skipped_steps = 0;   ///< Calls of decode that gave NaN because a gradient was not finite.
  std::int64_t deferred_tiles = 0;  ///< Tiles that did not fit, and waited in the residual.
  std::int64_t guard_clips = 0;     ///< Times that the guard acted on a segment.
  double density = 0;               ///< The share of elements sent.
  double slot_fill = 0;             ///< The share of the slots' room for tiles that was used.
  double dropped_norm = 0;   ///< Root of the sum of squares of all that decay and clips took from residuals.
  double residual_norm = 0;  ///< L2 norm of the residuals now.
};

/// What one native message holds.
struct MessageInfo {
  std::int64_t step_number = 0;
  bool finite = true;
  std::int64_t elements = 0;
  std::int64_t entries = 0;     ///< Elements that it sends; all of those that travel as float32.
  std::int64_t used_bytes = 0;  ///< Without the room that its slots leave empty.
  double slot_fill = 0;
  double least_bits = 0;          ///< The smallest budget whose slots hold the same tiles.
  double smallest_step_size = 0;  ///< Over its segments; 0 if all travel as float32.
  double largest_step_size = 0;
  int largest_level = 0;
  double entropy_bits = 0;  ///< Per element: the order-0 entropy of the levels, zeros included.
};

/// The size of a message for these tensors and this budget, which may be up to max_fixed_step_bits. It needs
/// memory only in proportion to the number of segments.
[[nodiscard]] std::int64_t message_bytes(std::span<const TensorSpec> tensors, double bits);

/// Checks the structure of a message in host memory, whatever its bytes, and describes it. Throws
/// ErrorCode::bad_message, or ErrorCode::mismatch if it was made for other lengths or another budget. A
/// message has no checksum, so a changed sign or level goes unnoticed.
[[nodiscard]] MessageInfo inspect_message(ConstView message, std::span<const TensorSpec> tensors,
                                          double bits);

/// One rank's native encoder and decoder for a list of tensors. It owns their float32 residuals.
///
/// encode and decode are ordered by their stream, never wait for the GPU, allocate nothing, and can be
/// captured in a CUDA graph. Calls on one codec must not overlap. Tensors need only their type's alignment;
/// messages are uint8 views aligned to 16 bytes. A view that a call writes may overlap no other of that call.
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
  /// A tile that contradicts its slot is NaN too. Other damage gives wrong values, but stays within bounds.
  void decode(ConstView messages, std::span<const View> results, float scale, Stream stream);

  /// Like decode, for messages that may be damaged: it inspects them first, and if one is wrong throws and
  /// leaves `results` untouched. It waits for the stream, and copies messages from a GPU to the host.
  void decode_checked(ConstView messages, std::span<const View> results, float scale, Stream stream);

  /// Throws, once, what a finished decode found wrong with its messages. It does not wait. encode, decode and
  /// stats call it first, and on the CPU decode also calls it last.
  void check();

  /// The residual of tensor `index`. It is valid as long as the codec, and ordered by the stream of encode.
  [[nodiscard]] ConstView residual(std::size_t index) const;

  /// The sum of what decay and clips took from the residual of tensor `index`, and of the results that NaN
  /// replaced. Needs track_dropped.
  [[nodiscard]] ConstView dropped(std::size_t index) const;

  /// Waits for `stream`.
  [[nodiscard]] CodecStats stats(Stream stream);

 private:
  struct [[gnu::visibility("hidden")]] Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire

#pragma GCC visibility pop
