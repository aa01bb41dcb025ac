#include "encode/message_coder.hpp"

#include <algorithm>

#include "core/cuda/launch.cuh"
#include "core/streams.hpp"
#include "encode/cuda/decode_kernel.cuh"
#include "encode/cuda/encode_kernel.cuh"
#include "encode/cuda/place_kernel.cuh"
#include "encode/cuda/sample_kernel.cuh"
#include "gradwire/buffer.hpp"

namespace gradwire::native::gpu {
namespace {

using gradwire::gpu::DeviceScope;
using gradwire::gpu::launch;
using gradwire::gpu::preload;

/// This many blocks prefetch their tiles, which fills 20 MB of the L2 cache.
constexpr int prefetching_blocks = 640;
constexpr int norm_threads = 256;

__global__ void squares_kernel(const float* values, std::int64_t count, double* total) {
  double squares = 0;
  const std::int64_t stride = std::int64_t{gridDim.x} * norm_threads;
  for (auto index = (std::int64_t{blockIdx.x} * norm_threads) + threadIdx.x; index < count; index += stride) {
    squares += static_cast<double>(values[index]) * values[index];
  }
  add_over_warp(squares, total);
}

/// Enough blocks that each thread has a few of the `items`.
std::int64_t blocks_for(std::int64_t items, int threads, std::int64_t most) {
  return std::clamp<std::int64_t>(items / (std::int64_t{4} * threads), 1, most);
}

/// Even an empty layout gets one batch, whose launch writes the header.
std::vector<Batch> cut_into_batches(const Layout& layout) {
  std::vector<Batch> batches(1);
  for (std::size_t index = 0; index < layout.segments.size(); ++index) {
    const Segment& segment = layout.segments[index];
    if (index > 0 && segment.tensor - batches.back().first_tensor >= Batch::max_tensors)
      batches.emplace_back();
    Batch& batch = batches.back();
    if (batch.segments == 0) {
      batch = {.first_tensor = segment.tensor,
               .first_segment = static_cast<int>(index),
               .first_tile = segment.tiles_before};
    }
    batch.tensors = segment.tensor - batch.first_tensor + 1;
    batch.tiles += segment.tiles;
    ++batch.segments;
  }
  return batches;
}

class CudaCoder final : public MessageCoder {
 public:
  CudaCoder(Layout layout, const CodecMemory& shared, Device device)
      : MessageCoder(device, std::move(layout), shared),
        device_(device),
        batches_(cut_into_batches(layout_)),
        counters_(device, DType::int32, std::int64_t{SizeCounters::words_per_tile} * layout_.tiles),
        records_(device, DType::uint8, layout_.tiles * std::int64_t{sizeof(TileRecord)}),
        stash_(device, DType::int32, layout_.message_words),
        pools_(Buffer::zeros(device, DType::uint8,
                             (layout_.tiles / Sampling::pooled_tiles) * std::int64_t{sizeof(PooledSample)})) {
    const DeviceScope scope(device);
    preload(prime_kernel);
    preload(sample_kernel);
    // Code compiled for older GPUs would not wait for the rule.
    can_overlap_ = preload(encode_kernel).ptxVersion >= 90;
    preload(place_kernel);
    preload(decode_kernel);
  }

  void encode(std::span<const ConstView> gradients, View target, Stream stream) override {
    auto* message = static_cast<Word*>(target.data);
    const DeviceScope scope(device_);
    auto* counters = static_cast<Word*>(counters_.view().data);
    const Clearing clearing{message, counters, static_cast<int>(counters_.size())};
    const Scratch scratch{
        {counters}, static_cast<TileRecord*>(records_.view().data), static_cast<Word*>(stash_.view().data)};
    const bool capturing = gradwire::gpu::is_capturing(device_, stream);
    const bool overlaps = can_overlap_ && !capturing;
    const int prefetching = overlaps ? prefetching_blocks : 0;
    std::int64_t clearing_blocks = blocks_for(layout_.message_words / 4, sample_threads, 64);
    for (Batch& batch : batches_) {
      bind(gradients, batch);
      if (primed_at_ != *memory_.resets)
        launch(prime_kernel, {batch.tiles, prime_threads}, stream, memory_, batch);
      const Sampling sampling{static_cast<PooledSample*>(pools_.view().data), sample_shares(batch)};
      launch(sample_kernel,
             {.blocks = (batch.segments * sampling.shares) + clearing_blocks,
              .threads = sample_threads,
              .overlaps = overlaps},
             stream, memory_, batch, sampling, clearing);
      launch(encode_kernel, {.blocks = batch.tiles, .threads = encode_threads, .overlaps = overlaps}, stream,
             memory_, batch, scratch, prefetching, message);
      launch(place_kernel,
             {.blocks = (batch.tiles + place_warps - 1) / place_warps,
              .threads = 32 * place_warps,
              .overlaps = overlaps},
             stream, memory_, batch.first_tile, batch.tiles, scratch, message);
      clearing_blocks = 0;
    }
    // A captured step may never run, or run later than a step that follows it here.
    if (!capturing) primed_at_ = *memory_.resets;
  }

  void decode(ConstView messages, std::span<const View> results, float scale, HeaderPolicy headers,
              Stream stream) override {
    const int count = count_of(messages);
    const DeviceScope scope(device_);
    const bool overlaps = can_overlap_ && !gradwire::gpu::is_capturing(device_, stream);
    // There is room for so many tiles, each a little larger than average. More would cost resident blocks.
    const int at_once = std::min(count, messages_at_once);
    const auto average =
        static_cast<int>(std::min<std::int64_t>(layout_.capacity / std::max(layout_.tiles, 1), 512));
    const Messages all{
        .words = static_cast<const Word*>(messages.data),
        .count = count,
        .scale = scale,
        .headers = headers,
        .staging_groups = (at_once * ((average * 9 / 32) + 2)) + 16,
        .unpacked_words = average < 64 ? at_once * 96 : 0,
        .groups_per_tile = static_cast<int>(layout_.message_words / std::max(layout_.tiles, 1) / 4) + 1};
    const std::size_t shared_bytes = ((4 * all.staging_groups) + all.unpacked_words + 4) * sizeof(Word);
    for (Batch& batch : batches_) {
      bind(results, batch);
      launch(decode_kernel, {std::max(batch.tiles, 1), decode_threads, shared_bytes, overlaps}, stream,
             memory_, batch, all);
    }
  }

 private:
  template <class Views>
  static void bind(const Views& views, Batch& batch) {
    for (int index = 0; index < batch.tensors; ++index) {
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the encoder's kernels only read.
      batch.data[index] = const_cast<void*>(views[batch.first_tensor + index].data);
      batch.dtypes[index] = views[batch.first_tensor + index].dtype;
    }
  }

  /// Pooling pays only for the larger samples of low budgets, and needs no more blocks than a large GPU runs
  /// at once.
  [[nodiscard]] int sample_shares(const Batch& batch) const {
    int groups = 0;
    for (const Segment& segment : std::span(layout_.segments).subspan(batch.first_segment, batch.segments)) {
      if (segment.tiles >= Sampling::pooled_tiles) groups = std::max(groups, SampledGroups(segment, 0).count);
    }
    return std::max(1, std::min(groups > 4 * sample_threads ? groups / (2 * sample_threads) : 1,
                                128 / std::max(batch.segments, 1)));
  }

  Device device_;
  std::vector<Batch> batches_;
  Buffer counters_;
  Buffer records_;
  Buffer stash_;
  Buffer pools_;

  bool can_overlap_ = false;
  std::int64_t primed_at_ = -1;
};

}  // namespace
}  // namespace gradwire::native::gpu

namespace gradwire::native {

std::unique_ptr<MessageCoder> make_cuda_coder(Layout layout, const CodecMemory& shared, Device device) {
  return std::make_unique<gpu::CudaCoder>(std::move(layout), shared, device);
}

void add_squares_on_gpu(ConstView values, double* total, Stream stream) {
  const gpu::DeviceScope scope(values.device);
  gpu::launch(gpu::squares_kernel, {gpu::blocks_for(values.size, gpu::norm_threads, 4096), gpu::norm_threads},
              stream, values.as<float>(), values.size, total);
}

}  // namespace gradwire::native
