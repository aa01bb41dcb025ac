#pragma once

#include <span>

#include "gradwire/buffer.hpp"
#include "share/checkpoint/saved_files.hpp"

// Brings saved data to the ranks of this job: a file's own bytes, or the mean over all files.
namespace gradwire::checkpoint {

/// The file that a rank inherits: that of its own number, or rank 0's if the number of ranks has changed.
[[nodiscard]] int inherited_file(const Transport& transport, std::span<const SavedFile> files, int rank);

/// Collective. Gives `sink` a section of the file that this rank inherits. Where another rank is its reader,
/// the bytes come over the transport.
void fetch(Transport& transport, std::span<const SavedFile> files, Section Outline::* section,
           const Sink& sink);

/// Collective. Gives each tensor of `snapshot` the largest usual factor that any rank saved for it, so that
/// no residual has to grow.
void take_largest_factors(Transport& transport, std::span<const SavedFile> files, Snapshot& snapshot);

/// Forms the mean of a vector over the ranks that saved. A rank that did not keep the vector counts as zero.
class SavedMean {
 public:
  /// Local. Allocates all that it needs. The mean is to count at the usual factors of `snapshot`, so each
  /// rank's values are rescaled from their own. Those that were saved without one are taken as they are.
  SavedMean(Transport& transport, std::span<const SavedFile> files, const Snapshot& snapshot);

  /// Collective. Gives `sink` the mean times `factor` in float32, or nothing if no rank kept the vector.
  void stream(Section Outline::* vector, float factor, const Sink& sink);

 private:
  /// Leaves this rank's share of the mean in `piece`.
  void read_share(Section Outline::* vector, std::int64_t offset, std::span<float> piece);

  Transport& transport_;
  std::span<const SavedFile> files_;
  std::vector<const TensorSnapshot*> tensors_;  ///< In the order of a file.
  OwnedStream stream_;
  Buffer on_device_;
  std::vector<float> values_;
  std::vector<double> sums_;
};

}  // namespace gradwire::checkpoint
