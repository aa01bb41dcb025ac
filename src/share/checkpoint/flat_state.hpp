#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "share/checkpoint/snapshot.hpp"

namespace gradwire::checkpoint {

/// The most that is read, written or sent at a time.
inline constexpr std::int64_t piece_bytes = std::int64_t{4} << 20;

/// The tensors in the order of a file: by the bytes of their names.
[[nodiscard]] std::vector<const TensorSnapshot*> by_name(const Snapshot& snapshot);

/// The residuals of all tensors, or their dropped vectors, end to end in the order of a file. Offsets are in
/// bytes. Each call has finished on the device when it returns.
class FlatState {
 public:
  FlatState(const Snapshot& snapshot, View TensorSnapshot::* member);

  /// 0 if the snapshot does not keep this vector.
  [[nodiscard]] std::int64_t bytes() const { return ends_.empty() ? 0 : ends_.back(); }

  void read(std::int64_t offset, std::span<std::byte> target) const;
  void write(std::int64_t offset, std::span<const std::byte> data) const;
  /// Like write, but only inside each tensor's stripe.
  void write_stripes(std::int64_t offset, std::span<const std::byte> data) const;
  void clear() const;

 private:
  struct Part {
    View bytes;
    std::int64_t stripe_begin = 0;
    std::int64_t stripe_end = 0;
  };

  /// Calls visit(view, position in the range) for each tensor's share of a range, and waits for the device.
  template <class Visit>
  void visit_range(std::int64_t offset, std::size_t count, bool stripes_only, Visit visit) const;

  std::vector<Part> parts_;
  std::vector<std::int64_t> ends_;
  Device device_;
  OwnedStream stream_;
};

}  // namespace gradwire::checkpoint
