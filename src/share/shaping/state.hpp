#pragma once

#include "gradwire/buffer.hpp"
#include "gradwire/sharer.hpp"
#include "share/ops/blend_ops.hpp"
#include "share/shaping/matrix.hpp"

namespace gradwire::shaping {

/// What shaping keeps between steps. A tensor's scales, directions and live mask are words that all ranks
/// have alike, and of which all zeros are a fresh start. Its health is this rank's own.
class State {
 public:
  /// The tensors must outlive it.
  State(Device device, std::span<const TensorSpec> tensors);

  /// Fills in the sizes, and the fields that last from step to step.
  [[nodiscard]] Matrix matrix(std::size_t tensor) const;
  /// The operation that saves the words, or undoes a step, whenever `uses` do so with the residuals.
  [[nodiscard]] BlendOp follow(const ResultUse* uses) const;

  /// Throws ErrorCode::bad_message unless the words are none, or possible for the tensor.
  void check(std::size_t tensor, std::span<const native::Word> stored) const;

  // These wait for `stream`.
  [[nodiscard]] std::vector<std::vector<native::Word>> words(Stream stream) const;
  void restore(const std::vector<std::span<const native::Word>>& words, Stream stream);
  /// The words of all tensors as they lie in memory, for a peer with the same tensors.
  [[nodiscard]] std::vector<native::Word> all_words(Stream stream) const;
  /// Takes such words, or none for a fresh start.
  void restore_all(const std::vector<native::Word>& words, Stream stream);
  /// It leaves out the tensors whose bits are dense, since those pass the stage by.
  [[nodiscard]] Health health(std::span<const double> residual_norms, std::span<const double> tensor_bits,
                              Stream stream) const;

 private:
  /// Where a tensor's data lies. docs/formats.md describes the words. In memory each run of them is
  /// padded, so that the next one is aligned.
  struct Places {
    Geometry geometry;
    std::int64_t first_word = 0;
    std::int64_t first_row = 0;
    // These count from its first word.
    std::array<std::int64_t, 2> progress{};
    std::array<std::int64_t, 2> scales{};
    std::array<std::int64_t, 2> basis{};
    std::int64_t live = 0;
    std::int64_t words = 0;
    std::vector<Shard> runs{};

    [[nodiscard]] std::vector<native::Word> stored(std::span<const native::Word> padded) const;
    [[nodiscard]] std::vector<native::Word> padded(std::span<const native::Word> stored) const;
  };

  std::span<const TensorSpec> tensors_;
  std::vector<Places> places_;
  Buffer words_;
  Buffer words_before_;
  Buffer chunks_;
  Buffer health_;
  Buffer row_health_;
};

}  // namespace gradwire::shaping
