#pragma once

#include <cmath>
#include <memory>

#include "gradwire/sharer.hpp"

namespace gradwire {

/// One kind of exchange: a local phase, a collective, and another local phase. Arguments have been checked.
class Exchanger {
 public:
  Exchanger() = default;
  Exchanger(const Exchanger&) = delete;
  Exchanger& operator=(const Exchanger&) = delete;
  virtual ~Exchanger() = default;

  /// Where messages vary in size, another local phase and collective come first. survey finds this rank's
  /// size, and returns whether exchange_sizes must follow.
  virtual bool survey(std::span<const View> /*gradients*/, Stream /*stream*/) { return false; }
  virtual void exchange_sizes() {}

  virtual void encode(std::span<const View> gradients, Stream stream) = 0;
  virtual void exchange(Stream stream) = 0;
  virtual void decode(std::span<const View> results, Stream stream) = 0;

  /// Throws what a finished step found wrong, without waiting.
  virtual void check() = 0;
  [[nodiscard]] virtual ConstView residual(std::size_t index) = 0;
  [[nodiscard]] virtual ConstView dropped(std::size_t index) = 0;

  /// Given the steps, fills in bytes_sent and what the codec knows. Waits for the stream.
  virtual void report(SharerStats& stats, Stream stream) = 0;
};

/// What each rank sends in `steps` ring all-reduces of float32 elements.
inline std::int64_t ring_bytes(std::int64_t elements, int ranks, std::int64_t steps) {
  const double per_step = 2.0 * sizeof(float) * static_cast<double>(elements) * (ranks - 1) / ranks;
  return std::llround(per_step * static_cast<double>(steps));
}

inline CodecOptions native_options(const SharerOptions& options) {
  return {.bits = options.bits,
          .guard = options.guard,
          .rounding = options.rounding,
          .decay = options.decay,
          .step = options.step,
          .track_dropped = options.track_dropped,
          .threads = options.threads};
}

// `transport` must outlive the exchanger.
std::unique_ptr<Exchanger> make_gather_exchanger(Transport& transport, const std::vector<TensorSpec>& tensors,
                                                 const SharerOptions& options);
std::unique_ptr<Exchanger> make_dense_exchanger(Transport& transport, const std::vector<TensorSpec>& tensors,
                                                const SharerOptions& options);
std::unique_ptr<Exchanger> make_nd4j_exchanger(Transport& transport, const std::vector<TensorSpec>& tensors,
                                               const SharerOptions& options, const Nd4jOptions& nd4j);

}  // namespace gradwire
