#include "share/nd4j/policy.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "core/fail.hpp"

namespace gradwire {
namespace {

/// What a bitmap counts as: its words for each element.
constexpr double bitmap_sparsity = 1.0 / 16;

struct History {
  double threshold;
  std::int64_t step;
  std::int64_t stays_bitmap;
};
using HistoryWords = std::array<std::uint32_t, sizeof(History) / sizeof(std::uint32_t)>;

void require(bool holds, const char* name, const char* range, double value) {
  if (!holds) fail(ErrorCode::invalid_argument, name, " must be ", range, ", not ", value);
}

bool is_threshold(double value) {
  return value >= Nd4jOptions::min_threshold && value <= Nd4jOptions::max_threshold;
}

void check_sparsity(const char* name, double value) {
  require(value > 0 && value < bitmap_sparsity, name, "above 0 and under 1/16", value);
}

}  // namespace

std::string_view name_of(ThresholdPolicy policy) {
  switch (policy) {
    case ThresholdPolicy::fixed:
      return "fixed";
    case ThresholdPolicy::adaptive:
      return "adaptive";
    case ThresholdPolicy::target_sparsity:
      return "target-sparsity";
  }
  return "unknown";
}

void check_options(const Nd4jOptions& options) {
  if (name_of(options.policy) == "unknown") {
    fail(ErrorCode::invalid_argument, "unknown threshold policy ", static_cast<int>(options.policy));
  }
  require(is_threshold(options.threshold), "threshold", "from 1e-30 to 1e30", options.threshold);
  check_sparsity("min_sparsity", options.min_sparsity);
  check_sparsity("max_sparsity", options.max_sparsity);
  check_sparsity("target_sparsity", options.target_sparsity);
  require(options.min_sparsity <= options.max_sparsity, "min_sparsity", "at most max_sparsity",
          options.min_sparsity);
  require(options.factor >= 0.5 && options.factor < 1, "factor", "from 0.5 to under 1", options.factor);
  require(options.clip_multiple >= 1 && options.clip_multiple <= 1e6, "clip_multiple", "from 1 to 1e6",
          options.clip_multiple);
  require(options.clip_period >= 0, "clip_period", "0 or more", options.clip_period);
}

Nd4jPolicy::Nd4jPolicy(const Nd4jOptions& options, std::int64_t elements)
    : options_(options),
      elements_(elements),
      bitmap_words_(nd4j::max_message_words(nd4j::Format::bitmap, elements)),
      threshold_(options.threshold) {
  check_options(options);
}

Nd4jPolicy::Message Nd4jPolicy::choose(std::int64_t hits, std::int64_t half_hits) const {
  if (elements_ == 0 || (!stays_bitmap_ && hits == 0)) return {};
  const std::int64_t list_words = nd4j::header_words + hits;
  if (!stays_bitmap_ && list_is_short(list_words)) return {nd4j::Format::threshold, list_words, hits};
  return {nd4j::Format::bitmap, bitmap_words_, hits + half_hits};
}

float Nd4jPolicy::clip_bound() const {
  const bool due = options_.clip_period > 0 && step_ > 0 && step_ % options_.clip_period == 0;
  return due ? static_cast<float>(options_.clip_multiple * threshold())
             : std::numeric_limits<float>::infinity();
}

void Nd4jPolicy::advance(const Message& sent) {
  ++step_;
  const bool bitmap = sent.format == nd4j::Format::bitmap;
  stays_bitmap_ = bitmap && sent.entries >= bitmap_words_ / 2;
  if (options_.policy == ThresholdPolicy::fixed || elements_ == 0) return;

  const double sparsity =
      bitmap ? bitmap_sparsity : static_cast<double>(sent.words) / static_cast<double>(elements_);
  const bool band = options_.policy == ThresholdPolicy::adaptive;
  if (sparsity < (band ? options_.min_sparsity : options_.target_sparsity)) threshold_ *= options_.factor;
  if (sparsity > (band ? options_.max_sparsity : options_.target_sparsity)) threshold_ *= 1 / options_.factor;
  threshold_ = std::clamp(threshold_, Nd4jOptions::min_threshold, Nd4jOptions::max_threshold);
}

std::vector<std::uint32_t> Nd4jPolicy::history() const {
  const auto words = std::bit_cast<HistoryWords>(History{threshold_, step_, stays_bitmap_ ? 1 : 0});
  return {words.begin(), words.end()};
}

void Nd4jPolicy::resume(std::span<const std::uint32_t> history) {
  if (history.empty()) {
    *this = Nd4jPolicy(options_, elements_);
    return;
  }
  HistoryWords words{};
  if (history.size() != words.size()) {
    fail(ErrorCode::bad_message, "the checkpoint's threshold history has ", history.size(), " words, not ",
         words.size());
  }
  std::ranges::copy(history, words.begin());
  const auto kept = std::bit_cast<History>(words);
  if (!is_threshold(kept.threshold)) {
    fail(ErrorCode::bad_message, "the checkpoint's history has the threshold ", kept.threshold);
  }
  threshold_ = kept.threshold;
  step_ = kept.step;
  stays_bitmap_ = kept.stays_bitmap != 0;
}

bool Nd4jPolicy::is_possible(std::int64_t words) const {
  return words == 0 || words == bitmap_words_ || (words > nd4j::header_words && list_is_short(words));
}

}  // namespace gradwire
