#pragma once

#include "share/native/exchanger.hpp"

namespace gradwire {

/// Averages the tensors whose budget is dense_bits, in their own types. Gradients that lie end to end are
/// summed where they are. The collectives do not depend on that, so ranks may differ in it.
class PlainSum {
 public:
  /// The context must outlive it.
  explicit PlainSum(const ExchangeContext& context);

  /// Collective, in stream order. Replaces the gradients by their means.
  void run(std::span<const View> gradients, Stream stream);
  /// In stream order, once the rest of the bucket has run. If any of it was not finite, it leaves NaN.
  void finish(std::span<const View> gradients, Stream stream) const;

 private:
  /// What one all-reduce sums.
  struct Piece {
    DType dtype;
    std::int64_t elements = 0;
    std::vector<ViewRange> ranges{};
  };

  void sum(const Piece& piece, std::span<const View> gradients, Stream stream);

  const ExchangeContext& context_;
  std::vector<ViewRange> ranges_;
  std::vector<ViewRange> float16_ranges_;
  std::vector<Piece> pieces_;
  std::int64_t bytes_sent_ = 0;
  std::vector<View> runs_;  ///< The stretches of memory of the piece in progress.
  Buffer stamps_;
  PeerHeaders<float> stamp_places_;
};

}  // namespace gradwire
