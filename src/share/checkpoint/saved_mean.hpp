#pragma once

#include <span>

#include "gradwire/buffer.hpp"
#include "share/checkpoint/saved_files.hpp"

namespace gradwire::checkpoint {

/// Forms the mean of a vector over the ranks that saved. A rank that did not keep the vector counts as zero.
class SavedMean {
 public:
  /// Local. Allocates all that it needs.
  SavedMean(Transport& transport, std::span<const SavedFile> files);

  /// Collective. Gives `sink` the mean times `factor` in float32, or nothing if no rank kept the vector.
  void stream(Section Outline::* vector, float factor, const Sink& sink);

 private:
  /// Leaves this rank's share of the mean in `piece`.
  void read_share(Section Outline::* vector, std::int64_t offset, std::span<float> piece);

  Transport& transport_;
  std::span<const SavedFile> files_;
  OwnedStream stream_;
  Buffer on_device_;
  std::vector<float> values_;
  std::vector<double> sums_;
};

}  // namespace gradwire::checkpoint
