#pragma once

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

  virtual void encode(std::span<const View> gradients, Stream stream) = 0;
  virtual void exchange(Stream stream) = 0;
  virtual void decode(std::span<const View> results, Stream stream) = 0;

  /// Throws what a finished step found wrong, without waiting.
  virtual void check() = 0;
  [[nodiscard]] virtual double bytes_per_step() const = 0;
  [[nodiscard]] virtual ConstView residual(std::size_t index) = 0;
  [[nodiscard]] virtual ConstView dropped(std::size_t index) = 0;
  [[nodiscard]] virtual CodecStats stats(Stream stream) = 0;
};

/// What each rank sends in a ring all-reduce of float32 elements.
inline double ring_bytes(std::int64_t elements, int ranks) {
  return 2.0 * sizeof(float) * static_cast<double>(elements) * (ranks - 1) / ranks;
}

// `transport` must outlive the exchanger.
std::unique_ptr<Exchanger> make_gather_exchanger(Transport& transport, const std::vector<TensorSpec>& tensors,
                                                 const SharerOptions& options);
std::unique_ptr<Exchanger> make_dense_exchanger(Transport& transport, const std::vector<TensorSpec>& tensors,
                                                const SharerOptions& options);

}  // namespace gradwire
