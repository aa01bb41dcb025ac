#include "cli/train/state.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <type_traits>

#include "gradwire/error.hpp"

namespace gradwire::cli::train {
namespace {

static_assert(std::endian::native == std::endian::little, "a saved state is little-endian");

constexpr std::array magic{'G', 'W', 'T', 'S'};
constexpr std::uint32_t state_version = 1;

[[noreturn]] void reject(const std::string& why) { throw Error(ErrorCode::bad_message, why); }

/// Gives `file` the fields of a state, in their order.
template <class File, class AnyState>
void visit_fields(File& file, AnyState& state) {
  file.length(state.settings);
  for (auto& setting : state.settings) file.lists(setting.name, setting.value);
  file.values(state.epochs, state.steps, state.random);
  file.lists(state.order, state.weights, state.moments);
  auto& totals = state.totals;
  file.values(totals.steps, totals.bytes_sent, totals.in_node_bytes, totals.dense_bytes,
              totals.codec.deferred_tiles, totals.codec.guard_clips, totals.nd4j_bitmap_steps);
  file.values(state.seconds, totals.encode_seconds, totals.exchange_seconds, totals.decode_seconds,
              totals.codec.density, totals.codec.dropped_norm);
}

class Writer {
 public:
  void values(const auto&... each) { (append(std::as_bytes(std::span(&each, 1))), ...); }
  void length(const auto& list) { values(std::uint64_t{list.size()}); }
  void lists(const auto&... each) { ((length(each), append(std::as_bytes(std::span(each)))), ...); }

  [[nodiscard]] std::vector<std::byte> take() { return std::move(bytes_); }

 private:
  void append(std::span<const std::byte> part) { bytes_.insert(bytes_.end(), part.begin(), part.end()); }

  std::vector<std::byte> bytes_;
};

class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : rest_(bytes) {}

  void values(auto&... each) { (fill(std::as_writable_bytes(std::span(&each, 1))), ...); }
  void lists(auto&... each) { ((length(each), fill(std::as_writable_bytes(std::span(each)))), ...); }

  void length(auto& list) {
    std::uint64_t count = 0;
    values(count);
    require(count);
    list.resize(count);
  }

  [[nodiscard]] bool at_end() const { return rest_.empty(); }

 private:
  void require(std::uint64_t bytes) const {
    if (bytes > rest_.size()) reject("its training state ends too early");
  }

  void fill(std::span<std::byte> target) {
    require(target.size());
    std::ranges::copy(rest_.first(target.size()), target.begin());
    rest_ = rest_.subspan(target.size());
  }

  std::span<const std::byte> rest_;
};

/// Kernels index the examples with it, unchecked.
bool is_shuffle(const std::vector<std::int32_t>& order) {
  std::vector<bool> seen(order.size());
  for (const std::int32_t example : order) {
    if (example < 0 || example >= std::ssize(order) || seen[example]) return false;
    seen[example] = true;
  }
  return true;
}

}  // namespace

std::vector<std::byte> serialize(const State& state) {
  Writer writer;
  writer.values(magic, state_version);
  visit_fields(writer, state);
  return writer.take();
}

State parse_state(std::span<const std::byte> bytes) {
  Reader reader(bytes);
  std::remove_const_t<decltype(magic)> found{};
  if (bytes.size() >= found.size()) reader.values(found);
  if (found != magic) reject("gradwire train did not write it");
  std::uint32_t version = 0;
  reader.values(version);
  if (version != state_version) {
    reject(
        fmt::format("its training state has version {}, and this program reads {}", version, state_version));
  }
  State state;
  visit_fields(reader, state);
  if (!reader.at_end() || state.steps < 0 || !is_shuffle(state.order))
    reject("its training state is damaged");
  return state;
}

SharerStats continued(const SharerStats& earlier, SharerStats now) {
  if (earlier.steps == 0) return now;
  const double new_share = static_cast<double>(now.steps) / static_cast<double>(earlier.steps + now.steps);
  now.codec.density = std::lerp(earlier.codec.density, now.codec.density, new_share);
  now.codec.dropped_norm = std::hypot(earlier.codec.dropped_norm, now.codec.dropped_norm);
  now.codec.deferred_tiles += earlier.codec.deferred_tiles;
  now.codec.guard_clips += earlier.codec.guard_clips;
  now.nd4j_bitmap_steps += earlier.nd4j_bitmap_steps;
  now.steps += earlier.steps;
  now.bytes_sent += earlier.bytes_sent;
  now.in_node_bytes += earlier.in_node_bytes;
  now.dense_bytes += earlier.dense_bytes;
  now.encode_seconds += earlier.encode_seconds;
  now.exchange_seconds += earlier.exchange_seconds;
  now.decode_seconds += earlier.decode_seconds;
  return now;
}

}  // namespace gradwire::cli::train
