#include "share/checkpoint/index.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/fail.hpp"
#include "encode/format.hpp"
#include "encode/tensors.hpp"
#include "share/checkpoint/flat_state.hpp"

namespace gradwire::checkpoint {
namespace {

void put_number(std::vector<std::byte>& index, std::uint64_t number, std::size_t bytes = 8) {
  for (std::size_t byte = 0; byte < bytes; ++byte)
    index.push_back(static_cast<std::byte>(number >> (8 * byte)));
}

template <class List>
void put_list(std::vector<std::byte>& index, const List& list) {
  put_number(index, list.size());
  const std::span bytes = std::as_bytes(std::span(list));
  index.insert(index.end(), bytes.begin(), bytes.end());
}

class Parser {
 public:
  Parser(std::span<const std::byte> index, std::string_view source) : rest_(index), source_(source) {}

  void require(bool holds, const char* otherwise) const {
    if (!holds) fail(ErrorCode::bad_message, source_, " is damaged: its index ", otherwise);
  }

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

  template <class Number = std::uint64_t>
  Number number() {
    Number value = 0;
    take(&value, sizeof value);
    return value;
  }

  template <class List>
  void list(List& target) {
    constexpr std::size_t width = sizeof(typename List::value_type);
    const std::uint64_t count = number();
    require(count <= rest_.size() / width, "ends too soon");
    target.resize(count);
    take(target.data(), count * width);
  }

 private:
  void take(void* target, std::size_t bytes) {
    require(bytes <= rest_.size(), "ends too soon");
    if (bytes > 0) std::memcpy(target, rest_.data(), bytes);
    rest_ = rest_.subspan(bytes);
  }

  std::span<const std::byte> rest_;
  std::string_view source_;
};

bool is_budget(double bits) {
  return bits == dense_bits || (bits >= min_bits && bits <= max_fixed_step_bits);
}

std::optional<SavedBudget> parse_budget(Parser& parser) {
  std::vector<SavedBudget> records;
  parser.list(records);
  if (records.empty()) return std::nullopt;
  const SavedBudget& budget = records.front();
  parser.require(records.size() == 1 && is_budget(budget.bits) && budget.seconds_per_byte >= 0 &&
                     budget.link_seconds >= 0 && budget.dense_steps >= 0 && budget.next_review >= 0,
                 "has an impossible budget");
  return budget;
}

double parse_tensor_bits(Parser& parser) {
  const auto bits = parser.number<double>();
  parser.require(bits == 0 || is_budget(bits), "has an impossible budget for a tensor");
  return bits;
}

const TensorSnapshot* find(const std::vector<const TensorSnapshot*>& sorted, const std::string& name) {
  const auto found = std::ranges::lower_bound(sorted, name, {}, &TensorSnapshot::name);
  return found != sorted.end() && (*found)->name == name ? *found : nullptr;
}

}  // namespace

std::uint32_t version_for(const Snapshot& snapshot) {
  const auto has_more = [](const TensorSnapshot& tensor) {
    return !tensor.shaping.empty() || tensor.usual_factor != 0;
  };
  return snapshot.budget || std::ranges::any_of(snapshot.tensors, has_more) ? 2 : 1;
}

std::vector<std::byte> index_of(const Snapshot& snapshot) {
  const std::uint32_t version = version_for(snapshot);
  std::vector<std::byte> index;
  put_list(index, snapshot.codec);
  put_list(index, snapshot.arrangement);
  put_list(index, snapshot.history);
  if (version >= 2)
    put_list(index, snapshot.budget ? std::vector{*snapshot.budget} : std::vector<SavedBudget>{});
  put_number(index, snapshot.tensors.size());
  for (const TensorSnapshot* tensor : by_name(snapshot)) {
    put_list(index, tensor->name);
    put_number(index, tensor->elements);
    put_list(index, tensor->history);
    if (version < 2) continue;
    put_number(index, std::bit_cast<std::uint64_t>(tensor->own_bits));
    put_number(index, std::bit_cast<std::uint64_t>(tensor->need));
    put_number(index, bits_of(tensor->usual_factor), sizeof(float));
    put_list(index, tensor->shaping);
  }
  return index;
}

Snapshot parse_index(std::span<const std::byte> index, std::uint32_t version, std::string_view source) {
  Parser parser(index, source);
  Snapshot snapshot;
  parser.list(snapshot.codec);
  parser.list(snapshot.arrangement);
  parser.list(snapshot.history);
  if (version >= 2) snapshot.budget = parse_budget(parser);
  std::uint64_t room = max_total_elements;
  for (std::uint64_t left = parser.number(); left > 0; --left) {
    TensorSnapshot tensor;
    parser.list(tensor.name);
    parser.require(snapshot.tensors.empty() || snapshot.tensors.back().name < tensor.name,
                   "has a name twice, or out of order");
    const std::uint64_t elements = parser.number();
    parser.require(elements <= room, "has more than 2^40 elements");
    room -= elements;
    tensor.elements = static_cast<std::int64_t>(elements);
    parser.list(tensor.history);
    if (version >= 2) {
      tensor.own_bits = parse_tensor_bits(parser);
      tensor.need = parse_tensor_bits(parser);
      tensor.usual_factor = parser.number<float>();
      parser.require(tensor.usual_factor == 0 || native::is_step_size(tensor.usual_factor),
                     "has an impossible usual factor");
      parser.list(tensor.shaping);
    }
    snapshot.tensors.push_back(std::move(tensor));
  }
  parser.require(parser.at_end(), "goes on after the last tensor");
  parser.require(version_for(snapshot) == version,
                 "lacks the budget, shaping or usual factor that its version stands for");
  return snapshot;
}

std::int64_t total_elements(const Snapshot& snapshot) {
  std::int64_t total = 0;
  for (const TensorSnapshot& tensor : snapshot.tensors) total += tensor.elements;
  return total;
}

void require_resumable(const Snapshot& saved, const Snapshot& now, std::string_view source) {
  // The file comes last: a long path may be cut when the error travels to the other ranks.
  const auto refuse = [&](const auto&... why) { fail(ErrorCode::mismatch, why..., " (", source, ")"); };
  if (saved.codec != now.codec) {
    refuse("the checkpoint is of the ", saved.codec, " codec, but this job uses the ", now.codec, " codec");
  }
  const auto theirs = by_name(saved);
  const auto ours = by_name(now);
  const auto spare =
      std::ranges::find_if(theirs, [&](auto* one) { return find(ours, one->name) == nullptr; });
  const std::string surplus =
      spare == theirs.end() ? "" : concat("has a tensor \"", (*spare)->name, "\" that this job lacks");
  for (const TensorSnapshot* tensor : ours) {
    const TensorSnapshot* match = find(theirs, tensor->name);
    if (match == nullptr) {
      refuse("the checkpoint has no tensor \"", tensor->name, "\"", surplus.empty() ? "" : ", and ", surplus);
    } else if (match->elements != tensor->elements) {
      refuse("tensor \"", tensor->name, "\" has ", match->elements, " elements in the checkpoint, but ",
             tensor->elements, " in this job");
    }
  }
  if (!surplus.empty()) refuse("the checkpoint ", surplus);
}

bool same_arrangement(const Snapshot& saved, const Snapshot& now) {
  constexpr std::string_view unguarded = "the guard off";
  std::string text = saved.arrangement;
  if (const std::size_t at = text.find(unguarded); at != std::string::npos) {
    text.replace(at, unguarded.size(), "the guard on");
  }
  // Shaping can start from any residuals, so a rank keeps its own.
  return text == now.arrangement || now.arrangement.starts_with(concat(text, shaped_mark));
}

void take_budgets(const Snapshot& saved, Snapshot& now) {
  const auto theirs = by_name(saved);
  now.budget = saved.budget;
  for (TensorSnapshot& tensor : now.tensors) {
    const TensorSnapshot& match = *find(theirs, tensor.name);
    tensor.own_bits = match.own_bits;
    tensor.need = match.need;
  }
}

void take_histories(const Snapshot& saved, Snapshot& now) {
  const auto theirs = by_name(saved);
  const auto is_shaped = [](const Snapshot& snapshot) {
    return snapshot.arrangement.find(shaped_mark) != std::string::npos;
  };
  const bool starts_shaping = is_shaped(now) && !is_shaped(saved);
  now.history = saved.history;
  for (TensorSnapshot& tensor : now.tensors) {
    const TensorSnapshot& match = *find(theirs, tensor.name);
    tensor.history = starts_shaping ? std::vector<std::uint32_t>{} : match.history;
    tensor.shaping = match.shaping;
    tensor.usual_factor = match.usual_factor;
  }
}

}  // namespace gradwire::checkpoint
