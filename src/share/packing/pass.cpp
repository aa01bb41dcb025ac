#include "share/packing/pass.hpp"

#include <algorithm>

#include "core/avx2.hpp"
#include "encode/cpu/workers.hpp"
#include "gradwire/codec.hpp"

namespace gradwire::packing {
namespace {

/// One thread holds a whole tile.
class OneLane {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): a pass fills the values before it reads them.
  explicit OneLane(int count) : count_(count) {}

  void read(const float* from) { std::copy_n(from, count_, values_); }
  void write(float* to) const { std::copy_n(values_, count_, to); }

  void unpack(const Code* codes, float unit) {
    for (int at = 0; at < count_; ++at) values_[at] = value_of(codes[at], unit);
  }

  void blend(Blend weights, const Code* before, float unit) {
    for (int at = 0; at < count_; ++at) values_[at] = weights.of(values_[at], value_of(before[at], unit));
  }

  [[nodiscard]] native::Word largest_bits() const {
    native::Word largest = 0;
    for (int at = 0; at < count_; ++at) largest = std::max(largest, magnitude_bits(values_[at]));
    return largest;
  }

  void pack(Code* codes, float inverse_unit) const {
    for (int at = 0; at < count_; ++at) codes[at] = code_of(values_[at], inverse_unit);
  }

  [[nodiscard]] static bool is_last_to_need_tile() { return true; }

 private:
  int count_;
  alignas(32) float values_[tile_elements];
};

void do_chunk(const Pass& pass, const Chunk& chunk) {
  for (int index = 0; index < chunk_tiles; ++index) pass.run<OneLane>(chunk, index);
}

/// Inlining compiles the whole pass for these instructions.
GRADWIRE_AVX2 __attribute__((flatten)) void do_chunk_with_avx2(const Pass& pass, const Chunk& chunk) {
  do_chunk(pass, chunk);
}

}  // namespace

void run_on_cpu(const Pass& pass, int threads) {
  constexpr int min_chunks_per_worker = 16;
  const auto work = best_simd() == Simd::avx2 ? do_chunk_with_avx2 : do_chunk;
  for_each_item(worker_count(threads, pass.count, min_chunks_per_worker), static_cast<int>(pass.count),
                [&](int index, int /*worker*/) { work(pass, pass.chunks[index]); });
}

}  // namespace gradwire::packing
