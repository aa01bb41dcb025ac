#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gradwire/sharer.hpp"

namespace gradwire::cli::train {

/// A choice that all ranks share, and that a resumed run must repeat.
struct NamedSetting {
  std::string name;  ///< As errors give it: "--seed".
  std::string value;
};

/// All that a rank needs, beside its Sharer's state, to go on training. A checkpoint holds it as attachment.
struct State {
  std::vector<NamedSetting> settings;
  std::int64_t epochs = 0;  ///< That were planned.
  std::int64_t steps = 0;   ///< That were taken.
  std::uint64_t random = 0;
  std::vector<std::int32_t> order;  ///< The examples' order after the last shuffle.
  std::vector<float> weights;
  std::vector<float> moments;  ///< The optimizer's.
  double seconds = 0;
  SharerStats totals;  ///< Only the fields that `continued` adds up.
};

/// The layout is in docs/formats.md.
[[nodiscard]] std::vector<std::byte> serialize(const State& state);

/// Throws ErrorCode::bad_message unless the bytes are a whole state of a known version.
[[nodiscard]] State parse_state(std::span<const std::byte> bytes);

/// The statistics of a run that had `earlier` when it was saved, and whose new Sharer has `now`.
[[nodiscard]] SharerStats continued(const SharerStats& earlier, SharerStats now);

}  // namespace gradwire::cli::train
