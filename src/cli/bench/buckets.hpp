#pragma once

#include <string>
#include <vector>

#include "gradwire/codec.hpp"

namespace gradwire::cli::bench {

/// How a gradient is cut into tensors, which lie end to end, and into buckets, which have a codec each.
struct Layout {
  std::string name;
  std::vector<std::vector<TensorSpec>> buckets;
  std::int64_t elements = 0;

  [[nodiscard]] static Layout flat(std::int64_t elements);

  /// The 148 tensors of GPT-2 (124M), in the buckets that PyTorch's DDP makes by default.
  [[nodiscard]] static Layout gpt2();
  /// The same for the 146 tensors of Llama 3.2 (1.2B).
  [[nodiscard]] static Layout llama();

  [[nodiscard]] std::vector<TensorSpec> tensors() const;

  /// For each bucket, the views of its tensors.
  template <class V>
  [[nodiscard]] std::vector<std::vector<V>> cut(V whole) const {
    std::vector<std::vector<V>> views;
    std::int64_t start = 0;
    for (const std::vector<TensorSpec>& bucket : buckets) {
      views.emplace_back();
      for (const TensorSpec& tensor : bucket) {
        views.back().push_back(whole.slice(start, tensor.elements));
        start += tensor.elements;
      }
    }
    return views;
  }
};

/// The native codecs of one rank. Its views are of the whole gradient.
class BucketCodecs {
 public:
  BucketCodecs(const Layout& layout, Device device, DType dtype, const CodecOptions& options);

  /// The sum over all buckets.
  [[nodiscard]] std::int64_t message_bytes() const;

  /// `messages` has room for a whole number of ranks. It holds all their messages for the first bucket, then
  /// those for the second, and so on. Returns for each bucket those of `count` ranks from `first` on.
  [[nodiscard]] std::vector<View> select(View messages, int first, int count) const;

  void encode(const std::vector<std::vector<ConstView>>& gradient, const std::vector<View>& messages,
              Stream stream);
  void decode(const std::vector<View>& messages, const std::vector<std::vector<View>>& result, Stream stream);

  /// In the order of the tensors.
  [[nodiscard]] std::vector<ConstView> residuals() const;

  /// Since construction. Waits for `stream`, and throws what a decode found wrong.
  [[nodiscard]] std::int64_t deferred_tiles(Stream stream);

 private:
  std::vector<Codec> codecs_;
};

}  // namespace gradwire::cli::bench
