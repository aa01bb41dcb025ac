#pragma once

#include <atomic>
#include <vector>

#include "encode/codec_memory.hpp"
#include "encode/cpu/tile_kernels.hpp"

namespace gradwire::native {

/// Threads round and pack batches of tiles on their own, and take turns only to claim room in the slot.
class CpuEncoder {
 public:
  CpuEncoder(const Layout& layout, const CodecMemory& memory, const TileKernels& kernels, int workers);

  void encode(std::span<const ConstView> gradients, Word* message);

 private:
  static constexpr int batch_tiles = 4;

  struct Scratch {
    Sample sample;
    std::array<TileWork, batch_tiles> tiles;
  };

  /// A tile between rounding and its place in the message.
  struct Rounded {
    int segment = 0;
    int tile = 0;
    TileSource source;
    int wanted_words = 0;
    double dropped_squares = 0;
    int offset = -1;  ///< In the payload; -1 if it is deferred.
  };

  void rule(int index, Sample& sample);
  [[nodiscard]] Rounded locate(int turn) const;
  void round(int turn, const TileSource& next, Rounded& rounded, TileWork& work) const;
  void claim_room(int turn, Rounded& rounded, const TileWork& work);
  void place(const Rounded& rounded, TileWork& work) const;
  void encode_batch(int batch, Scratch& scratch);

  const Layout& layout_;
  CodecMemory memory_;
  const TileKernels& kernels_;
  std::vector<Scratch> scratch_;  ///< One for each worker.

  // These members belong to the call in progress.
  std::span<const ConstView> gradients_;
  Word* message_ = nullptr;
  std::atomic<int> claimed_batches_{0};
  int claimed_words_ = 0;  ///< In the current segment, deferred tiles included.
  bool finite_ = true;
};

}  // namespace gradwire::native
