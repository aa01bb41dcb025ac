#pragma once

#include <cstdint>

#include "gradwire/nd4j.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire {

/// Throws unless every field is in range.
void check_options(const Nd4jOptions& options);

/// Decides one rank's threshold, format and clipping from step to step. It sees only counts, and sees them
/// before anything leaves the residual, so a change of format loses nothing.
class Nd4jPolicy {
 public:
  struct Message {
    nd4j::Format format = nd4j::Format::threshold;
    std::int64_t words = 0;    ///< 0 if there is nothing to send.
    std::int64_t entries = 0;  ///< Elements that it changes.
  };

  Nd4jPolicy(const Nd4jOptions& options, std::int64_t elements);

  [[nodiscard]] float threshold() const { return static_cast<float>(threshold_); }

  /// This step's message, if `hits` elements reach the threshold, and `half_hits` others a bitmap's half
  /// step.
  [[nodiscard]] Message choose(std::int64_t hits, std::int64_t half_hits) const;

  /// The size that this step clips the residual to, after encoding. Infinite if it does not clip.
  [[nodiscard]] float clip_bound() const;

  /// Ends the step.
  void advance(const Message& sent);

  /// What a checkpoint keeps. An empty history is a fresh start.
  [[nodiscard]] std::vector<std::uint32_t> history() const;
  void resume(std::span<const std::uint32_t> history);

  /// No message is longer.
  [[nodiscard]] std::int64_t bitmap_words() const { return bitmap_words_; }

  /// Whether a rank with as many elements can choose a message of this size.
  [[nodiscard]] bool is_possible(std::int64_t words) const;

 private:
  [[nodiscard]] bool list_is_short(std::int64_t words) const { return words < elements_ / 16; }

  Nd4jOptions options_;
  std::int64_t elements_;
  std::int64_t bitmap_words_;
  double threshold_;
  bool stays_bitmap_ = true;
  std::int64_t step_ = 0;
};

}  // namespace gradwire
