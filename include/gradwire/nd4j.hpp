#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "gradwire/view.hpp"

#pragma GCC visibility push(default)

// ND4J's threshold and bitmap messages, bit for bit. A message is an int32 view; see docs/formats.md.
namespace gradwire::nd4j {

/// The values are those of header word 3.
enum class Format : std::uint8_t {
  threshold = 0,  ///< A list with one signed index for each element of size t or more.
  bitmap = 1,     ///< Two bits an element: nothing, +t, -t or -t/2.
};

inline constexpr std::int64_t header_words = 4;
inline constexpr std::int64_t max_elements = 0x7FFFFFFF;

/// The room that encode needs. A bitmap always has this size. Throws for a length or limit out of range.
[[nodiscard]] std::int64_t max_message_words(Format format, std::int64_t elements,
                                             std::optional<std::int64_t> limit = std::nullopt);

struct EncodeOptions {
  Format format = Format::threshold;
  double threshold = 1e-3;  ///< t. It is rounded to float32, and must be a normal number above 0 there.
  /// A fraction f, from 0 to under 1. In place of `threshold`, t is then (1 - f) times the largest finite
  /// size.
  std::optional<double> relative{};
  /// The most entries in a list. Hits with higher indices keep their bits. A bitmap takes no limit.
  std::optional<std::int64_t> limit{};
};

/// What encode did, or what count found that it would do. In a bitmap, half steps count too.
struct Counts {
  std::int64_t found = 0;  ///< Hits before the limit.
  std::int64_t entries = 0;
  std::int64_t words = 0;  ///< The message's length, header included.
  float threshold = 0;
};

struct MessageInfo {
  Format format = Format::threshold;
  std::int64_t elements = 0;
  float threshold = 0;
  std::int64_t entries = 0;     ///< Elements that it changes.
  std::int64_t negative = 0;    ///< Entries that add -t.
  std::int64_t half_steps = 0;  ///< Entries that add -t/2.
  std::int64_t words = 0;
};

/// Checks every bit of a message in host memory, whatever its bytes, and describes it. The view is int32, or
/// uint8 of any alignment, and holds the message and nothing else. It needs memory only in proportion to the
/// view. Throws ErrorCode::bad_message, or ErrorCode::mismatch if the message is not for `elements`.
[[nodiscard]] MessageInfo inspect_message(ConstView message,
                                          std::optional<std::int64_t> elements = std::nullopt);

struct DecodeOptions {
  double scale = 1;
  /// The format of every message, if the caller knows it. A GPU then decodes 8 bitmaps in one launch, not 8.
  std::optional<Format> format{};
};

struct CodecOptions {
  int threads = 0;             ///< On the CPU. 0 is OpenMP's default.
  std::optional<Simd> simd{};  ///< On the CPU. By default best_simd(). Results do not depend on it.
};

/// Encodes and decodes vectors of up to `largest` elements on one device. It owns only scratch memory.
///
/// Values are float32, float64, float16 or bfloat16, and need only their type's alignment. 16-bit values are
/// compared with the float32 t, and each sum is rounded to their type. encode, count and decode are ordered
/// by their stream, never wait for the GPU, allocate nothing, and can be captured in a CUDA graph. Calls on
/// one codec must not overlap, nor may the views of one call.
class Codec {
 public:
  Codec(Device device, std::int64_t largest, const CodecOptions& options = {});
  Codec(Codec&&) noexcept;
  Codec& operator=(Codec&&) noexcept;
  ~Codec();

  /// Adds `gradient`, if there is one, to `values`, and moves one step of each hit from there into `message`,
  /// which has at least max_message_words. Words past the message are left alone. The gradient has the type
  /// of the values, or 16 bits if they are float32.
  void encode(View values, std::optional<ConstView> gradient, View message, const EncodeOptions& options,
              Stream stream);

  /// Changes nothing, and leaves the counts that encode would.
  void count(ConstView values, std::optional<ConstView> gradient, const EncodeOptions& options,
             Stream stream);

  /// Gives what the last encode or count found. Waits for `stream`.
  [[nodiscard]] Counts counts(Stream stream);

  /// Adds the messages, times the scale, to `target`, in their order. Each has its own format and threshold,
  /// and its view may go on past its end. Whatever the bytes, it stays inside the views: it leaves out a
  /// message with a wrong header, or an index out of range, and check() reports that. It does not see a
  /// repeated index.
  void decode(std::span<const ConstView> messages, View target, const DecodeOptions& options, Stream stream);

  /// Like decode, for messages that may be damaged: it inspects them first, and if one is wrong throws and
  /// leaves `target` untouched. It waits for the stream, and copies messages from a GPU to the host.
  void decode_checked(std::span<const ConstView> messages, View target, const DecodeOptions& options,
                      Stream stream);

  /// Throws ErrorCode::bad_message, once, if a finished decode left something out. It does not wait. decode
  /// and counts call it first, and on the CPU decode also calls it last.
  void check();

 private:
  struct [[gnu::visibility("hidden")]] Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire::nd4j

#pragma GCC visibility pop
