#pragma once

#include "encode/codec_memory.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::native {

/// The memory that a rank's encoders keep between steps, however its tensors are grouped into messages.
class EncoderStorage {
 public:
  /// It has `histories` fresh segment histories, and no residuals yet. After the tensors' residuals come
  /// `scratch_elements`, which coders may use as residuals within a step.
  EncoderStorage(Device device, std::span<const TensorSpec> tensors, int histories,
                 const CodecOptions& options, std::int64_t scratch_elements = 0);
  EncoderStorage(const EncoderStorage&) = delete;
  EncoderStorage& operator=(const EncoderStorage&) = delete;
  ~EncoderStorage() = default;

  // Coders that were made before one of these two calls must not run after it.
  void make_residuals();
  /// Replaces the segment histories by `count` fresh ones.
  void reset_histories(int count);

  [[nodiscard]] bool has_residuals() const { return memory_.residuals != nullptr; }

  /// The fields that coders share.
  [[nodiscard]] const CodecMemory& memory() const { return memory_; }
  [[nodiscard]] std::int64_t residual_start(std::size_t tensor) const { return starts_[tensor]; }
  [[nodiscard]] View residual(std::size_t tensor) const { return part_of(residuals_, tensor); }
  [[nodiscard]] bool tracks_dropped() const { return tracks_dropped_; }
  /// Throws unless it is tracked.
  [[nodiscard]] View dropped(std::size_t tensor) const;

  /// The length of all tensors' residuals, with their padding. The scratch elements start there.
  [[nodiscard]] std::int64_t padded_elements() const { return starts_.back(); }
  [[nodiscard]] View scratch() const {
    return residuals_.view().slice(padded_elements(), all_elements_ - padded_elements());
  }
  /// Call it when segment histories may have been put back to before their first step.
  void note_reset() { ++resets_; }

  /// The reverse of stored_histories. Throws ErrorCode::bad_message if a history does not fit its segment's
  /// `tiles`.
  [[nodiscard]] static std::vector<SegmentHistory> parse_histories(std::span<const Word> words,
                                                                   std::span<const int> tiles);

  // These five wait for `stream`.
  /// Each segment's history, as a checkpoint stores it, end to end.
  [[nodiscard]] std::vector<Word> stored_histories(Stream stream) const;
  void restore_histories(const std::vector<SegmentHistory>& histories, Stream stream);
  [[nodiscard]] std::int64_t steps(Stream stream) const;
  [[nodiscard]] CodecStats stats(Stream stream) const;
  /// The L2 norm of some of the residuals.
  [[nodiscard]] double norm_of(ConstView residuals, Stream stream) const;

  /// All zeros are a fresh history.
  static constexpr std::size_t stored_history_words = 25;

 private:
  [[nodiscard]] View part_of(const Buffer& all, std::size_t tensor) const;

  Device device_;
  bool tracks_dropped_;
  std::vector<std::int64_t> starts_;
  std::vector<std::int64_t> lengths_;
  std::int64_t all_elements_;
  Buffer residuals_;
  Buffer dropped_;
  Buffer histories_;
  Buffer totals_;
  Buffer faults_;
  Buffer squares_;
  std::int64_t resets_ = 0;
  CodecMemory memory_;
};

}  // namespace gradwire::native
