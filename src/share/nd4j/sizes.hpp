#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/transport.hpp"
#include "share/nd4j/policy.hpp"

namespace gradwire {

/// What a rank tells the others before it sends a message.
struct Announcement {
  std::int64_t words = 0;
  std::uint32_t step = 0;  ///< Modulo 2^32.
  std::uint32_t finite = 0;
};

/// Every rank's message size in the current step.
class MessageSizes {
 public:
  /// `transport` must outlive it.
  explicit MessageSizes(Transport& transport);

  /// Collective. Throws ErrorCode::mismatch if ranks are at different steps, and ErrorCode::bad_message for a
  /// size that `policy` cannot choose.
  void exchange(std::int64_t step, std::int64_t words, bool finite, const Nd4jPolicy& policy);

  [[nodiscard]] std::span<const std::int64_t> words() const { return words_; }
  [[nodiscard]] bool all_finite() const { return all_finite_; }

  /// By one exchange, to all peers.
  [[nodiscard]] std::int64_t bytes_sent() const {
    return std::int64_t{sizeof(Announcement)} * (transport_.ranks() - 1);
  }

 private:
  Transport& transport_;
  std::vector<Announcement> announcements_;
  std::vector<std::int64_t> words_;
  bool all_finite_ = true;
};

}  // namespace gradwire
