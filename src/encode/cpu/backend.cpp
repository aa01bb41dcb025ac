#include "encode/backend.hpp"

#include "encode/cpu/encoder.hpp"
#include "encode/cpu/workers.hpp"

namespace gradwire::native {
namespace {

/// Fewer tiles than this do not repay waking a thread.
constexpr int min_tiles_per_worker = 16;
constexpr int decode_batch_tiles = 8;
constexpr std::int64_t large_tensor_elements = 1 << 23;

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Layout& layout, const CodecMemory& memory, Simd simd, int threads)
      : layout_(layout),
        memory_(memory),
        kernels_(kernels_for(simd)),
        workers_(worker_count(threads, layout.tiles, min_tiles_per_worker)),
        encoder_(layout, memory, kernels_, workers_) {}

  void encode(std::span<const ConstView> gradients, Word* message, Stream /*stream*/) override {
    encoder_.encode(gradients, message);
  }

  void decode(const Word* messages, int count, std::span<const View> results, float scale,
              Stream /*stream*/) override {
    const Verdict verdict = check_headers(messages, count);
    if (verdict == Verdict::not_finite && memory_.counts_steps) ++memory_.totals->skipped_steps;
    scale *= read(memory_.loss_scale).factor;
    for_each_item(workers_, (layout_.tiles + decode_batch_tiles - 1) / decode_batch_tiles,
                  [&](int batch, int) {
                    const int end = std::min((batch + 1) * decode_batch_tiles, layout_.tiles);
                    for (int index = batch * decode_batch_tiles; index < end; ++index) {
                      const Segment& segment = memory_.segments[memory_.segment_of_tile[index]];
                      decode_tile(messages, count, scale, verdict, segment, index - segment.tiles_before,
                                  results[segment.tensor]);
                    }
                  });
  }

 private:
  enum class Verdict : std::uint8_t { good, not_finite, refused };

  Verdict check_headers(const Word* messages, int count) const {
    const auto header_of = [&](int index) {
      MessageHeader header{};
      std::memcpy(&header, messages + (index * memory_.message_words), sizeof header);
      return header;
    };
    Word flags = 0;
    for (int index = 0; index < count; ++index) {
      const HeaderVerdict verdict = check_header(header_of(index), header_of(0), memory_.layout_hash);
      if (verdict.fault != HeaderFault::none) {
        *memory_.faults = {verdict, static_cast<Word>(index) + 1};
        return Verdict::refused;
      }
      flags |= header_of(index).flags;
    }
    return (flags & not_finite_flag) != 0 ? Verdict::not_finite : Verdict::good;
  }

  bool add_tile(const Segment& segment, const Word* slot, int tile, float scale, float* sums) const {
    if (segment.raw()) {
      for (int element = 0; element < segment.elements; ++element) {
        sums[element] = std::fma(float_of(slot[element]), scale, sums[element]);
      }
      return true;
    }
    const FoundTile found = find_tile(segment, slot, tile);
    return found.valid && kernels_.accumulate(slot + found.start, found.shape, found.step * scale, sums);
  }

  void decode_tile(const Word* messages, int count, float scale, Verdict verdict, const Segment& segment,
                   int tile, const View& result) const {
    const std::int64_t first = std::int64_t{tile} * tile_elements;
    const int elements = segment.elements_in(tile);
    alignas(32) std::array<float, tile_elements> sums{};
    for (int index = 0; index < count && verdict != Verdict::refused; ++index) {
      if (add_tile(segment, messages + (index * memory_.message_words) + segment.slot, tile, scale,
                   sums.data())) {
        continue;
      }
      std::atomic_ref(memory_.faults->damaged_tile) = index + 1;
      verdict = Verdict::refused;
    }
    if (verdict == Verdict::not_finite && memory_.dropped != nullptr) {
      float* dropped = memory_.dropped + segment.residual + first;
      const float weight = memory_.dropped_weight * read(memory_.loss_scale).inverse;
      for (int element = 0; element < elements; ++element) dropped[element] += weight * sums[element];
    }
    if (verdict != Verdict::good) sums.fill(float_of(nan_bits));
    kernels_.store(sums.data(), elements, result.dtype, result.slice(segment.start + first, elements).data,
                   result.size >= large_tensor_elements);
  }

  const Layout& layout_;
  CodecMemory memory_;
  const TileKernels& kernels_;
  int workers_;
  CpuEncoder encoder_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const Layout& layout, const CodecMemory& memory, Simd simd,
                                          int threads) {
  return std::make_unique<CpuBackend>(layout, memory, simd, threads);
}

}  // namespace gradwire::native
