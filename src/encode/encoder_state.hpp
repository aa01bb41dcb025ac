#pragma once

#include "encode/codec_memory.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::native {

/// The memory that a rank's encoders keep between steps, however its tensors are grouped into messages.
class EncoderState {
 public:
  /// It has `states` fresh segment states, and no residuals yet.
  EncoderState(Device device, std::span<const TensorSpec> tensors, int states, const CodecOptions& options);
  EncoderState(const EncoderState&) = delete;
  EncoderState& operator=(const EncoderState&) = delete;
  ~EncoderState() = default;

  // Coders that were made before one of these two calls must not run after it.
  void make_residuals();
  /// Replaces the segment states by `count` fresh ones.
  void reset_states(int count);

  [[nodiscard]] bool has_residuals() const { return memory_.residuals != nullptr; }

  /// The fields that coders share.
  [[nodiscard]] const CodecMemory& memory() const { return memory_; }
  [[nodiscard]] std::int64_t residual_start(std::size_t tensor) const { return starts_[tensor]; }
  [[nodiscard]] View residual(std::size_t tensor) const { return part_of(residuals_, tensor); }
  [[nodiscard]] bool tracks_dropped() const { return tracks_dropped_; }
  /// Throws unless it is tracked.
  [[nodiscard]] View dropped(std::size_t tensor) const;

  /// The length of the array that holds all residuals, with their padding.
  [[nodiscard]] std::int64_t padded_elements() const { return starts_.back(); }
  /// Call it when segment states may have been put back to before their first step.
  void note_reset() { ++resets_; }

  /// The reverse of stored_states. Throws ErrorCode::bad_message if a state does not fit its segment's
  /// `tiles`.
  [[nodiscard]] static std::vector<SegmentState> parse_states(std::span<const Word> words,
                                                              std::span<const int> tiles);

  // These four wait for `stream`.
  /// Each segment's state, as a checkpoint stores it, end to end.
  [[nodiscard]] std::vector<Word> stored_states(Stream stream) const;
  void restore_states(const std::vector<SegmentState>& states, Stream stream);
  [[nodiscard]] std::int64_t steps(Stream stream) const;
  [[nodiscard]] CodecStats stats(Stream stream) const;

  /// All zeros are a fresh state.
  static constexpr std::size_t stored_state_words = 25;
  /// A stored state has no use for its last word, which is 0, and leaves it to this object's owner.
  static constexpr std::size_t spare_state_word = stored_state_words - 1;

 private:
  [[nodiscard]] View part_of(const Buffer& all, std::size_t tensor) const;

  Device device_;
  bool tracks_dropped_;
  std::vector<std::int64_t> starts_;
  std::vector<std::int64_t> lengths_;
  Buffer residuals_;
  Buffer dropped_;
  Buffer states_;
  Buffer totals_;
  Buffer faults_;
  Buffer squares_;
  std::int64_t resets_ = 0;
  CodecMemory memory_;
};

}  // namespace gradwire::native
