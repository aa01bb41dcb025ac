#include "share/handshake.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <vector>

#include "comm/together.hpp"
#include "core/fail.hpp"
#include "core/hash.hpp"
#include "encode/format.hpp"

namespace gradwire {
namespace {

/// Text of a fixed size. What does not fit is cut, and a hash of the whole takes its place, so that unequal
/// texts stay unequal.
template <std::size_t Size>
struct FixedText {
  std::array<char, Size> characters{};

  FixedText() = default;
  explicit FixedText(std::string text) {
    if (text.size() >= Size || text.find('\0') != std::string::npos) {
      const std::uint64_t hash = hash_in<char>(empty_hash, text);
      text = concat(text.substr(0, std::min(text.find('\0'), Size - 24)), "... #", std::hex, hash);
    }
    std::ranges::copy(text, characters.begin());
  }

  [[nodiscard]] std::string text() const { return {characters.data(), strnlen(characters.data(), Size)}; }
};

using SettingText = FixedText<32>;
using TensorText = FixedText<160>;

/// "rank 2" or "ranks 0-3, 5".
std::string name_ranks(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += concat(first > 0 ? ", " : "", ranks[first]);
    if (last > first) text += concat("-", ranks[last]);
  }
  return text;
}

template <class ValueOf>
void require_agreement(int ranks, std::string_view what, ValueOf value_of) {
  struct Group {
    std::string value;
    std::vector<int> ranks;
  };
  std::vector<Group> groups;
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string value = value_of(rank);
    auto group = std::ranges::find(groups, value, &Group::value);
    if (group == groups.end()) group = groups.insert(group, {value, {}});
    group->ranks.push_back(rank);
  }
  if (groups.size() == 1) return;
  std::string values;
  for (const Group& group : groups) {
    values += concat(values.empty() ? "" : "; ", group.value, " on ", name_ranks(group.ranks));
  }
  fail(ErrorCode::mismatch, "ranks disagree on ", what, ": ", values);
}

/// The shortest text that tells this number from every other.
std::string exact_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}

struct Setting {
  std::string_view name;
  std::string value;
};

/// Equally many, whatever the options. Checkpoints store their names and values.
std::vector<Setting> codec_settings(const SharerOptions& options) {
  const Nd4jOptions nd4j = options.nd4j.value_or(Nd4jOptions{});
  return {{"the codec", options.nd4j ? "nd4j" : "native"},
          {"bits", exact_text(options.bits)},
          {"the guard", options.guard ? "on" : "off"},
          {"rounding", options.rounding == Rounding::nearest ? "nearest" : "toward-zero"},
          {"decay", exact_text(options.decay)},
          {"the step size", options.step ? exact_text(*options.step) : "automatic"},
          {"the threshold policy", concat(name_of(nd4j.policy))},
          {"min_sparsity", exact_text(nd4j.min_sparsity)},
          {"max_sparsity", exact_text(nd4j.max_sparsity)},
          {"target_sparsity", exact_text(nd4j.target_sparsity)},
          {"factor", exact_text(nd4j.factor)},
          {"clip_multiple", exact_text(nd4j.clip_multiple)},
          {"clip_period", concat(nd4j.clip_period)},
          {"the result", nd4j.sum ? "sum" : "mean"}};
}

std::vector<Setting> shared_settings(const SharerOptions& options, std::size_t tensors) {
  std::vector<Setting> settings = codec_settings(options);
  settings.insert(settings.begin(), {"the message format version", concat(native::format_version)});
  settings.insert(settings.end(), {{"the exchange", concat(name_of(options.exchange))},
                                   {"the loss scale", options.loss_scale ? "given" : "none"},
                                   {"rollback", options.rollback || options.loss_scale ? "on" : "off"},
                                   {"the node", options.node ? "given" : "found by host"},
                                   {"the number of tensors", concat(tensors)}});
  return settings;
}

void compare_tensors(Transport& transport, std::span<const TensorSpec> tensors) {
  // In rounds, to bound the memory for many ranks and tensors.
  constexpr std::size_t round = 256;
  for (std::size_t first = 0; first < tensors.size(); first += round) {
    std::vector<TensorText> mine;
    for (const TensorSpec& tensor : tensors.subspan(first, std::min(round, tensors.size() - first))) {
      mine.emplace_back(
          concat(tensor.elements, " ", name_of(tensor.dtype), " elements named \"", tensor.name, "\""));
    }
    const std::vector<TensorText> all = comm::gather_records(transport, mine);
    for (std::size_t index = 0; index < mine.size(); ++index) {
      require_agreement(transport.size(), concat("tensor ", first + index),
                        [&](int rank) { return all[(rank * mine.size()) + index].text(); });
    }
  }
}

}  // namespace

void require_same_setup(Transport& transport, std::span<const TensorSpec> tensors,
                        const SharerOptions& options) {
  const std::vector<Setting> settings = shared_settings(options, tensors.size());
  std::vector<SettingText> mine;
  mine.reserve(settings.size());
  for (const Setting& setting : settings) mine.emplace_back(setting.value);
  const std::vector<SettingText> all = comm::gather_records(transport, mine);
  for (std::size_t index = 0; index < mine.size(); ++index) {
    require_agreement(transport.size(), settings[index].name,
                      [&](int rank) { return all[(rank * mine.size()) + index].text(); });
  }
  compare_tensors(transport, tensors);
}

void require_same_bucket(Transport& transport, std::span<const std::size_t> tensors) {
  std::string indices;
  for (const std::size_t index : tensors) indices += concat(indices.empty() ? "" : " ", index);
  const std::vector<TensorText> all = comm::gather_records(transport, TensorText("{" + indices + "}"));
  require_agreement(transport.size(), "a bucket's tensors", [&](int rank) { return all[rank].text(); });
}

std::vector<int> find_nodes(Transport& transport, std::optional<int> given) {
  if (given) return comm::gather_records(transport, *given);
  const auto hosts = comm::gather_records(transport, hash_in<char>(empty_hash, transport.host()));
  std::vector<int> nodes;
  nodes.reserve(hosts.size());
  for (const std::uint64_t host : hosts) {
    nodes.push_back(static_cast<int>(std::ranges::find(hosts, host) - hosts.begin()));
  }
  return nodes;
}

std::string describe_codec(const SharerOptions& options) {
  std::string text;
  for (const Setting& setting : codec_settings(options)) {
    text += concat(text.empty() ? "" : ", ", setting.name, " ", setting.value);
  }
  return text;
}

}  // namespace gradwire
