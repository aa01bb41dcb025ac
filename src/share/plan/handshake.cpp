#include "share/plan/handshake.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <vector>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/rank_groups.hpp"
#include "encode/format.hpp"
#include "encode/tensors.hpp"
#include "share/plan/coded_tensors.hpp"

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

/// Collective. Compares the ranks' texts place by place. `name_of_place(index)` is for the error.
template <class Text, class NameOfPlace>
void require_agreement(Transport& transport, const std::vector<Text>& mine, NameOfPlace name_of_place) {
  const std::vector<Text> all = comm::gather_records(transport, mine);
  std::vector<std::string> values(transport.ranks());
  for (std::size_t index = 0; index < mine.size(); ++index) {
    for (std::size_t rank = 0; rank < values.size(); ++rank)
      values[rank] = all[(rank * mine.size()) + index].text();
    if (const auto groups = group_ranks(values); groups.size() > 1) {
      fail(ErrorCode::mismatch, "ranks disagree on ", name_of_place(index), ": ", describe_groups(groups));
    }
  }
}

/// The shortest text that tells this number from every other.
std::string exact_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}

std::string bits_text(double bits) {
  if (bits == auto_bits) return "auto";
  return bits == dense_bits ? "dense" : exact_text(bits);
}

struct Setting {
  std::string_view name;
  std::string value;
};

/// Gives equally many settings, whatever the options. Checkpoints store their names and values.
std::vector<Setting> codec_settings(const SharerOptions& options) {
  const Nd4jOptions nd4j = options.nd4j.value_or(Nd4jOptions{});
  return {{"the codec", options.nd4j ? "nd4j" : "native"},
          {"bits", bits_text(options.bits)},
          {"the guard", options.guard ? "on" : "off"},
          {"rounding", options.rounding == Rounding::nearest ? "nearest" : "toward-zero"},
          {"decay", exact_text(options.decay)},
          {"the step size", options.step_size ? exact_text(*options.step_size) : "automatic"},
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
                                   {"shaping", wants_shaping(options) ? "on" : "off"},
                                   {"least_bits", exact_text(options.least_bits)},
                                   {"slack", exact_text(options.slack)},
                                   {"rebalance", options.rebalance ? "on" : "off"},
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
      mine.emplace_back(concat(tensor.elements, " ", name_of(tensor.dtype), " elements named \"", tensor.name,
                               "\"", tensor.shape.empty() ? "" : " of shape ", shape_text(tensor.shape)));
    }
    require_agreement(transport, mine, [&](std::size_t index) { return concat("tensor ", first + index); });
  }
}

}  // namespace

void require_same_setup(Transport& transport, std::span<const TensorSpec> tensors,
                        const SharerOptions& options) {
  const std::vector<Setting> settings = shared_settings(options, tensors.size());
  std::vector<SettingText> mine;
  mine.reserve(settings.size());
  for (const Setting& setting : settings) mine.emplace_back(setting.value);
  require_agreement(transport, mine, [&](std::size_t index) { return settings[index].name; });
  compare_tensors(transport, tensors);
}

void require_same_bucket(Transport& transport, std::span<const std::size_t> tensors) {
  std::string indices;
  for (const std::size_t index : tensors) indices += concat(indices.empty() ? "" : " ", index);
  require_agreement(transport, std::vector{TensorText("{" + indices + "}")},
                    [](std::size_t /*index*/) { return "a bucket's tensors"; });
}

void require_same_budget(Transport& transport, double bits, std::span<const double> by_tensor) {
  const std::vector mine{SettingText(bits_text(bits)),
                         SettingText(concat("#", std::hex, hash_in<double>(empty_hash, by_tensor)))};
  require_agreement(transport, mine,
                    [](std::size_t index) { return index == 0 ? "bits" : "the tensors that have them"; });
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

std::string describe_codec(SharerOptions options) {
  options.guard = true;  // The text always says "on", so that this option does not make a resume inexact.
  std::string text;
  for (const Setting& setting : codec_settings(options)) {
    text += concat(text.empty() ? "" : ", ", setting.name, " ", setting.value);
  }
  return text;
}

}  // namespace gradwire
