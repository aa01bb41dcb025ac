#include "share/handshake.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <vector>

#include "core/fail.hpp"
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
      std::uint64_t hash = 0xCBF29CE484222325U;
      for (const char character : text) hash = (hash ^ static_cast<std::uint8_t>(character)) * 0x100000001B3U;
      text = concat(text.substr(0, std::min(text.find('\0'), Size - 24)), "... #", std::hex, hash);
    }
    std::ranges::copy(text, characters.begin());
  }

  [[nodiscard]] std::string text() const { return {characters.data(), strnlen(characters.data(), Size)}; }
};

using Setting = FixedText<32>;
using TensorText = FixedText<160>;

constexpr std::array setting_names{"the message format version", "the exchange", "bits", "the guard",
                                   "the number of tensors"};

struct Greeting {
  int error_code = 0;
  FixedText<400> error;
  std::array<Setting, setting_names.size()> settings;
};

/// Each rank's `mine`, in rank order.
template <class T>
std::vector<T> gather(Transport& transport, std::span<const T> mine) {
  std::vector<T> all(mine.size() * transport.size());
  std::ranges::copy(mine, all.begin() + static_cast<std::ptrdiff_t>(mine.size() * transport.rank()));
  transport.all_gather_host({all.data(), static_cast<std::int64_t>(all.size() * sizeof(T)), DType::uint8});
  return all;
}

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

struct Group {
  std::string value;
  std::vector<int> ranks;
};

template <class ValueOf>
std::vector<Group> group_ranks(int ranks, ValueOf value_of) {
  std::vector<Group> groups;
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string value = value_of(rank);
    auto group = std::ranges::find(groups, value, &Group::value);
    if (group == groups.end()) group = groups.insert(group, {value, {}});
    group->ranks.push_back(rank);
  }
  return groups;
}

template <class ValueOf>
void require_agreement(int ranks, std::string_view what, ValueOf value_of) {
  const std::vector<Group> groups = group_ranks(ranks, value_of);
  if (groups.size() == 1) return;
  std::string values;
  for (const Group& group : groups) {
    values += concat(values.empty() ? "" : "; ", group.value, " on ", name_ranks(group.ranks));
  }
  fail(ErrorCode::mismatch, "ranks disagree on ", what, ": ", values);
}

void raise_failures(const std::vector<Greeting>& greetings) {
  const auto failed =
      std::ranges::find_if(greetings, [](const Greeting& one) { return one.error_code != 0; });
  if (failed == greetings.end()) return;
  std::string text;
  const auto ranks = static_cast<int>(greetings.size());
  for (const Group& group : group_ranks(ranks, [&](int rank) { return greetings[rank].error.text(); })) {
    if (!group.value.empty())
      text += concat(text.empty() ? "" : "; ", name_ranks(group.ranks), ": ", group.value);
  }
  throw Error(static_cast<ErrorCode>(failed->error_code), text);
}

/// The shortest text that tells this number from every other.
std::string exact_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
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
    const std::vector<TensorText> all = gather<TensorText>(transport, mine);
    for (std::size_t index = 0; index < mine.size(); ++index) {
      require_agreement(transport.size(), concat("tensor ", first + index),
                        [&](int rank) { return all[(rank * mine.size()) + index].text(); });
    }
  }
}

}  // namespace

void handshake(Transport& transport, std::span<const TensorSpec> tensors, const SharerOptions& options,
               const std::optional<Error>& failure) {
  Greeting mine;
  if (failure) {
    mine.error_code = static_cast<int>(failure->code());
    mine.error = decltype(mine.error)(failure->what());
  } else {
    mine.settings = {Setting(concat(native::format_version)), Setting(concat(name_of(options.exchange))),
                     Setting(exact_text(options.bits)), Setting(options.guard ? "on" : "off"),
                     Setting(concat(tensors.size()))};
  }
  const std::vector<Greeting> all = gather<Greeting>(transport, {&mine, 1});
  raise_failures(all);
  for (std::size_t index = 0; index < setting_names.size(); ++index) {
    require_agreement(transport.size(), setting_names[index],
                      [&](int rank) { return all[rank].settings[index].text(); });
  }
  compare_tensors(transport, tensors);
}

}  // namespace gradwire
