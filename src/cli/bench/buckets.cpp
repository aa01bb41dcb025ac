#include "cli/bench/buckets.hpp"

#include <numeric>
#include <ranges>

namespace gradwire::cli::bench {
namespace {

using Shapes = std::vector<std::vector<std::int64_t>>;

/// The shapes are in the order of the forward pass. DDP takes tensors as their gradients become ready, and
/// closes a bucket once it has reached its limit: 1 MiB for the first, and 25 MiB for the others.
Layout in_buckets(std::string name, const Shapes& shapes) {
  constexpr std::int64_t mebibyte = (1 << 20) / sizeof(float);
  Layout layout{.name = std::move(name)};
  std::int64_t room = 0;
  for (const std::vector<std::int64_t>& shape : std::views::reverse(shapes)) {
    if (room <= 0) {
      room = layout.buckets.empty() ? mebibyte : 25 * mebibyte;
      layout.buckets.emplace_back();
    }
    const std::int64_t length = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
    layout.buckets.back().push_back({std::to_string(layout.elements), length, DType::float32, shape});
    layout.elements += length;
    room -= length;
  }
  return layout;
}

}  // namespace

Layout Layout::flat(std::int64_t elements) { return {"flat", {{{"flat", elements}}}, elements}; }

// In both models the output layer shares the token embedding.
Layout Layout::gpt2() {
  constexpr std::int64_t width = 768;
  Shapes shapes{{50257, width}, {1024, width}};
  const auto norm = [&] { shapes.insert(shapes.end(), 2, {width}); };
  const auto linear = [&](std::int64_t in, std::int64_t out) {
    shapes.insert(shapes.end(), {{out, in}, {out}});
  };
  for (int layer = 0; layer < 12; ++layer) {
    norm();
    linear(width, 3 * width);
    linear(width, width);
    norm();
    linear(width, 4 * width);
    linear(4 * width, width);
  }
  norm();
  return in_buckets("gpt2", shapes);
}

Layout Layout::llama() {
  constexpr std::int64_t width = 2048;
  const Shapes attention{{width}, {width, width}, {width / 4, width}, {width / 4, width}, {width, width}};
  const Shapes perceptron{{width}, {4 * width, width}, {4 * width, width}, {width, 4 * width}};
  Shapes shapes{{128256, width}};
  for (int layer = 0; layer < 16; ++layer) {
    shapes.insert(shapes.end(), attention.begin(), attention.end());
    shapes.insert(shapes.end(), perceptron.begin(), perceptron.end());
  }
  shapes.push_back({width});
  return in_buckets("llama", shapes);
}

std::vector<TensorSpec> Layout::tensors() const {
  std::vector<TensorSpec> all;
  for (const std::vector<TensorSpec>& bucket : buckets) all.insert(all.end(), bucket.begin(), bucket.end());
  return all;
}

BucketCodecs::BucketCodecs(const Layout& layout, Device device, DType dtype, const CodecOptions& options) {
  for (std::vector<TensorSpec> tensors : layout.buckets) {
    for (TensorSpec& tensor : tensors) tensor.dtype = dtype;
    codecs_.emplace_back(device, std::move(tensors), options);
  }
}

std::int64_t BucketCodecs::message_bytes() const {
  std::int64_t bytes = 0;
  for (const Codec& codec : codecs_) bytes += codec.message_bytes();
  return bytes;
}

std::vector<View> BucketCodecs::select(View messages, int first, int count) const {
  const std::int64_t ranks = messages.size / message_bytes();
  std::vector<View> views;
  std::int64_t start = 0;
  for (const Codec& codec : codecs_) {
    const std::int64_t bytes = codec.message_bytes();
    views.push_back(messages.slice(start + (first * bytes), count * bytes));
    start += ranks * bytes;
  }
  return views;
}

void BucketCodecs::encode(const std::vector<std::vector<ConstView>>& gradient,
                          const std::vector<View>& messages, Stream stream) {
  for (std::size_t i = 0; i < codecs_.size(); ++i) codecs_[i].encode(gradient[i], messages[i], stream);
}

void BucketCodecs::decode(const std::vector<View>& messages, const std::vector<std::vector<View>>& result,
                          Stream stream) {
  for (std::size_t i = 0; i < codecs_.size(); ++i) codecs_[i].decode(messages[i], result[i], 1, stream);
}

std::vector<ConstView> BucketCodecs::residuals() const {
  std::vector<ConstView> views;
  for (const Codec& codec : codecs_) {
    for (std::size_t i = 0; i < codec.tensors().size(); ++i) views.push_back(codec.residual(i));
  }
  return views;
}

std::int64_t BucketCodecs::deferred_tiles(Stream stream) {
  std::int64_t tiles = 0;
  for (Codec& codec : codecs_) tiles += codec.stats(stream).deferred_tiles;
  return tiles;
}

}  // namespace gradwire::cli::bench
