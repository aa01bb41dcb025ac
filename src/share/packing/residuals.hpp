#pragma once

#include "gradwire/buffer.hpp"
#include "share/packing/pass.hpp"

namespace gradwire::packing {

/// The residuals of all tensors in 16 bits. The calls that take a stream work in its order, and need `make`.
///
/// The unpacked values of a tensor include its padding, which must be zero when they are packed.
class Residuals {
 public:
  /// Some tensors, and where each one's values lie.
  using Selection = Buffer;

  /// `lengths` include the padding, and are multiples of 4. On the CPU, 0 `threads` are OpenMP's default.
  Residuals(Device device, std::span<const std::int64_t> lengths, bool can_undo, int threads);

  /// Allocates them, as zeros.
  void make();
  [[nodiscard]] bool are_made() const { return are_made_; }

  void unpack(const Selection& tensors, float* values, Stream stream) const;
  void pack(const Selection& tensors, float* values, Stream stream) const;
  /// Does the pass that `uses` ask for, as BlendOp does.
  void blend(const ResultUse* uses, Stream stream) const;
  void clear(Stream stream) const;

  /// One tensor, from the first value on. It allocates nothing.
  [[nodiscard]] Selection only(std::size_t tensor) const;
  /// Several tensors, each from its entry in `starts` on.
  [[nodiscard]] Selection select(std::span<const std::size_t> tensors,
                                 std::span<const std::int64_t> starts) const;

 private:
  void run(Pass::Kind kind, const Buffer& chunks, float* values, const ResultUse* uses, Stream stream) const;

  Device device_;
  int threads_;
  std::vector<Chunk> chunks_;
  std::vector<std::int64_t> first_chunks_{0};  ///< Of each tensor, and last their number.
  std::int64_t elements_ = 0;
  std::int64_t tile_count_ = 0;
  bool can_undo_;
  bool are_made_ = false;
  Buffer placed_chunks_;
  Buffer tiles_;
  Buffer codes_;
};

}  // namespace gradwire::packing
