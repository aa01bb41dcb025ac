#include "encode/message_coder.hpp"

#include "encode/cpu/encoder.hpp"
#include "encode/cpu/workers.hpp"

namespace gradwire::native {
namespace {

/// Fewer tiles than this do not repay waking a thread.
constexpr int min_tiles_per_worker = 16;
constexpr int decode_batch_tiles = 16;
constexpr std::int64_t large_tensor_elements = 1 << 23;

class CpuCoder final : public MessageCoder {
 public:
  CpuCoder(Layout layout, const CodecMemory& shared, Simd simd, int threads)
      : MessageCoder(Device::cpu(), std::move(layout), shared),
        kernels_(kernels_for(simd)),
        workers_(worker_count(threads, layout_.tiles, min_tiles_per_worker)),
        encoder_(layout_, memory_, kernels_, workers_) {}

  void encode(std::span<const ConstView> gradients, View message, Stream /*stream*/) override {
    encoder_.encode(gradients, static_cast<Word*>(message.data));
  }

  void decode(ConstView received, std::span<const View> results, float scale, HeaderPolicy headers,
              Stream /*stream*/) override {
    const auto* messages = static_cast<const Word*>(received.data);
    const int count = count_of(received);
    const Soundness told = headers.withholds() ? Soundness::not_finite : Soundness::good;
    const Soundness soundness = headers.checked_by_caller ? told : check_headers(messages, count);
    scale *= read(memory_.loss_scale).value;
    for_each_item(workers_, (layout_.tiles + decode_batch_tiles - 1) / decode_batch_tiles,
                  [&](int batch, int) {
                    const int end = std::min((batch + 1) * decode_batch_tiles, layout_.tiles);
                    for (int index = batch * decode_batch_tiles; index < end; ++index) {
                      const Segment& segment = memory_.segments[memory_.segment_of_tile[index]];
                      decode_tile(messages, count, scale, soundness, segment, index - segment.tiles_before,
                                  results[segment.tensor]);
                    }
                    kernels_.finish_stores();
                  });
  }

 private:
  enum class Soundness : std::uint8_t { good, not_finite, refused };

  Soundness check_headers(const Word* messages, int count) const {
    const auto header_of = [&](int index) {
      MessageHeader header{};
      std::memcpy(&header, messages + (index * memory_.message_words), sizeof header);
      return header;
    };
    Word flags = 0;
    for (int index = 0; index < count; ++index) {
      const HeaderCheck check = check_header(header_of(index), header_of(0), memory_.layout_hash);
      if (check.fault != HeaderFault::none) {
        *memory_.faults = {check, static_cast<Word>(index) + 1};
        return Soundness::refused;
      }
      flags |= header_of(index).flags;
    }
    if ((flags & not_finite_flag) == 0) return Soundness::good;
    ++memory_.totals->skipped_steps;
    return Soundness::not_finite;
  }

  bool add_tile(const Segment& segment, const Word* slot, int tile, float scale, float* sums) const {
    if (segment.raw()) {
      for (int element = 0; element < segment.elements; ++element) {
        float& sum = sums[transposed(element)];
        sum = std::fma(float_of(slot[element]), scale, sum);
      }
      return true;
    }
    const FoundTile found = find_tile(segment, slot, tile);
    return found.valid && kernels_.accumulate(slot + found.start, found.shape, found.step_size * scale, sums);
  }

  void decode_tile(const Word* messages, int count, float scale, Soundness soundness, const Segment& segment,
                   int tile, const View& result) const {
    const std::int64_t first = std::int64_t{tile} * tile_elements;
    const int elements = segment.elements_in(tile);
    alignas(64) std::array<float, tile_elements> sums{};  // By position.
    for (int index = 0; index < count && soundness != Soundness::refused; ++index) {
      if (add_tile(segment, messages + (index * memory_.message_words) + segment.slot, tile, scale,
                   sums.data())) {
        continue;
      }
      std::atomic_ref(memory_.faults->damaged_tile) = index + 1;
      soundness = Soundness::refused;
    }
    if (soundness == Soundness::not_finite && memory_.dropped != nullptr) {
      float* dropped = memory_.dropped + segment.residual + first;
      const float weight = memory_.dropped_weight * read(memory_.loss_scale).inverse;
      for (int element = 0; element < elements; ++element)
        dropped[element] += weight * sums[transposed(element)];
    }
    if (soundness != Soundness::good) sums.fill(float_of(nan_bits));
    kernels_.store(sums.data(), elements, result.dtype, result.slice(segment.start + first, elements).data,
                   result.size >= large_tensor_elements);
  }

  const TileKernels& kernels_;
  int workers_;
  CpuEncoder encoder_;
};

}  // namespace

std::unique_ptr<MessageCoder> make_cpu_coder(Layout layout, const CodecMemory& shared, Simd simd,
                                             int threads) {
  return std::make_unique<CpuCoder>(std::move(layout), shared, simd, threads);
}

}  // namespace gradwire::native
