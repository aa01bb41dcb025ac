#pragma once

#include "share/native/store.hpp"

namespace gradwire {

/// One bucket's way to its residuals, which are float32 between `open` and `close`. Exchangers change them
/// only through the coders and the operations that it makes.
///
/// Packed residuals are unpacked into scratch that the buckets share. Others stay where the store has them.
class BucketResiduals {
 public:
  BucketResiduals(const NativeStore& store, std::span<const std::size_t> tensors);

  // These two enclose the bucket's work, in stream order.
  void open(Stream stream) const;
  void close(Stream stream) const;

  /// `coded` is an index into Allotment::coded, of one of the bucket's tensors.
  [[nodiscard]] std::int64_t start(std::size_t coded) const { return starts_[coded]; }

  /// The coder's encode adds to these residuals, and takes from them what it sends.
  [[nodiscard]] std::unique_ptr<native::MessageCoder> make_coder(native::Layout layout) const;
  [[nodiscard]] shaping::Stage make_stage(std::span<const std::size_t> tensors) const;
  // These operations move whole residuals into a float32 sum, or count a sum as dropped.
  [[nodiscard]] Flatten flatten(float weight, float* flat, native::Word limit_bits = infinity_bits) const;
  [[nodiscard]] Unflatten unflatten_or_drop(const float* flat) const;
  [[nodiscard]] Weigh weigh(float weight) const;
  [[nodiscard]] Withhold withhold_or_drop() const;
  [[nodiscard]] FinishShard finish_shard(float weight, const float* sums) const;

 private:
  /// It is null while the store has no residuals.
  [[nodiscard]] float* values() const;
  [[nodiscard]] bool unpacks() const;
  [[nodiscard]] float* dropped() const { return store_.storage_.memory().dropped; }

  const NativeStore& store_;
  std::vector<std::int64_t> starts_;
  // These are for packed residuals.
  std::shared_ptr<const Buffer> unpacked_;
  View sides_;
  packing::Residuals::Selection selection_;
};

}  // namespace gradwire
