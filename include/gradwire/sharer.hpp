#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/codec.hpp"
#include "gradwire/transport.hpp"

namespace gradwire {

enum class Exchange : std::uint8_t {
  gather,  ///< All-gather the encoded messages, and decode them all.
  dense,   ///< Plain float32 all-reduce.
};

[[nodiscard]] std::string_view name_of(Exchange exchange);

/// How a rank's threshold follows its sparsity: the words of its last message for each element.
enum class ThresholdPolicy : std::uint8_t {
  fixed,
  adaptive,         ///< Keeps the sparsity from min_sparsity to max_sparsity.
  target_sparsity,  ///< Steers it towards target_sparsity.
};

[[nodiscard]] std::string_view name_of(ThresholdPolicy policy);

/// Sharing in ND4J's threshold and bitmap messages, with ND4J's defaults. The tensors are one flat vector of
/// fewer than 2^31 elements. Only `threshold` may differ between ranks.
struct Nd4jOptions {
  static constexpr double min_threshold = 1e-30;
  static constexpr double max_threshold = 1e30;

  ThresholdPolicy policy = ThresholdPolicy::adaptive;
  double threshold = 1e-4;     ///< Of the first step.
  double min_sparsity = 1e-4;  ///< All three are above 0 and under 1/16.
  double max_sparsity = 1e-2;
  double target_sparsity = 1e-3;
  double factor = 0.9659363289248456;  ///< A step multiplies or divides the threshold by it: 0.5 to under 1.
  /// Every clip_period steps, or never if that is 0, the residual is clipped to clip_multiple thresholds. The
  /// excess is counted as dropped.
  double clip_multiple = 5;
  int clip_period = 5;
  bool sum = false;  ///< Give the sum over ranks, as ND4J does, in place of the mean.
};

/// All but track_dropped and threads must be the same on all ranks. See CodecOptions for the fields that it
/// shares; the dense exchange has no use for bits, guard, rounding, decay and step.
struct SharerOptions {
  double bits = 1.0;
  Exchange exchange = Exchange::gather;
  bool guard = true;
  Rounding rounding = Rounding::nearest;
  double decay = 1;
  std::optional<double> step;
  /// ND4J's codec in place of the native one. The fields above must then keep their defaults.
  std::optional<Nd4jOptions> nd4j;
  bool track_dropped = false;
  int threads = 0;
};

struct Nd4jStats {
  double threshold = 0;           ///< Of the next step.
  std::int64_t bitmap_steps = 0;  ///< The others sent a list, or nothing.
};

/// This rank's totals since construction.
struct SharerStats {
  std::int64_t steps = 0;
  std::int64_t bytes_sent = 0;   ///< Handed to the transport for peers, headers and padding included.
  std::int64_t dense_bytes = 0;  ///< What a float32 ring all-reduce would have sent.
  double encode_seconds = 0;     ///< The phases as the device saw them. Waiting for peers counts as exchange.
  double exchange_seconds = 0;
  double decode_seconds = 0;
  CodecStats codec;  ///< With the dense exchange the density is 1, and nothing is owed or dropped.
  Nd4jStats nd4j;    ///< Zeros unless ND4J's codec is in use.
};

/// Averages gradients over the ranks of a transport, on its device. What a step does not deliver stays in
/// this rank's residual, and a later step delivers it. One thread uses a Sharer at a time.
class Sharer {
 public:
  /// Collective. If ranks differ in tensors or settings, or one has a bad argument, all of them throw an
  /// error that names the ranks and the values.
  Sharer(std::shared_ptr<Transport> transport, std::vector<TensorSpec> tensors,
         const SharerOptions& options = {});
  Sharer(Sharer&&) noexcept;
  Sharer& operator=(Sharer&&) noexcept;
  ~Sharer();

  /// Collective, in stream order. Replaces the gradients, given in the order of the tensors, by their mean
  /// over ranks; all ranks get the same bits. If any gradient holds inf or NaN, all become NaN on all ranks,
  /// and the next step is unharmed. It allocates nothing, and on NCCL does not wait for the GPU.
  /// With ND4J's codec it does wait, until the transport's deadline, so no CUDA graph can hold it.
  void average(std::span<const View> gradients, Stream stream = nullptr);

  /// Waits for `stream` until the transport's deadline, and throws what went wrong in the steps on it. On
  /// NCCL, call it before anything that waits for the GPU without a deadline, as freeing memory and ~Sharer
  /// do.
  void synchronize(Stream stream = nullptr);

  /// What this rank still owes for a tensor, in float32; zeros with the dense exchange.
  [[nodiscard]] ConstView residual(std::string_view name);

  /// The sum of what this rank dropped from a tensor, in float32. Needs track_dropped.
  [[nodiscard]] ConstView dropped(std::string_view name);

  /// Local. Waits for `stream`.
  [[nodiscard]] SharerStats stats(Stream stream = nullptr);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire
