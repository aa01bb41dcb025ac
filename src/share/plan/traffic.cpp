#include "share/plan/traffic.hpp"

#include <algorithm>
#include <numeric>

#include "encode/layout.hpp"

namespace gradwire {
namespace {

using Tensors = std::span<const CodedTensor>;
using Counts = std::vector<std::int64_t>;

Counts message_words_by_owner(Tensors tensors, const Ownership& ownership, int owners, double bits) {
  Counts words(static_cast<std::size_t>(owners));
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].is_dense) continue;
    for (const OwnedRange& shard : ownership[index])
      words[shard.owner] += native::slot_words(shard.elements, bits * tensors[index].share);
  }
  std::ranges::transform(words, words.begin(), native::framed_words);
  return words;
}

/// The most that any rank sends, if it sends each owner that owner's `out` and gives all others its own
/// `back`.
std::int64_t busiest(const Counts& out, const Counts& back, bool relayed) {
  const std::int64_t all_out = std::reduce(out.begin(), out.end());
  const std::int64_t all_back = std::reduce(back.begin(), back.end());
  const auto owners = static_cast<int>(out.size());
  std::int64_t most = 0;
  Shard own;
  for (int owner = 0; owner < owners; ++owner) {
    own = {own.first + own.elements, back[owner]};
    const Shard handed_out = relayed ? relayed_part(all_back, owners, owner) : own;
    const std::int64_t to_relays = own.elements - overlap_of(own, handed_out).elements;
    most = std::max(most, all_out - out[owner] + to_relays + ((owners - 1) * handed_out.elements));
  }
  return most;
}

std::int64_t bytes_of_legs(Tensors tensors, const Ownership& ownership, int owners, LegBits legs,
                           bool relayed) {
  const Counts back =
      legs.back > 0 ? message_words_by_owner(tensors, ownership, owners, legs.back) : Counts(owners);
  return native::bytes_in(
      busiest(message_words_by_owner(tensors, ownership, owners, legs.out), back, relayed));
}

std::int64_t in_node_bytes(const Division& division, Tensors tensors) {
  Counts floats(division.shards.size(), float_alignment);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].is_dense) continue;
    for (const OwnedRange& share : division.stripes[index])
      floats[share.owner] += aligned_floats(share.elements);
  }
  return native::bytes_in(busiest(floats, floats, false));
}

}  // namespace

Division::Division(Tensors tensors, Exchange across_nodes, int node_count, int ranks_per_node, double bits)
    : across(across_nodes), nodes(node_count), stripes(assign_owners(tensors, ranks_per_node, bits)) {
  const int owners = across == Exchange::gather ? 1 : nodes;
  for (int stripe = 0; stripe < ranks_per_node; ++stripe) {
    shards.push_back(assign_owners(tensors_of(tensors, stripes, stripe), owners, bits));
  }
}

Load load_of(const Division& division, Tensors tensors, double bits) {
  const int nodes = division.nodes;
  std::int64_t direct = 0;
  std::int64_t relayed = 0;
  for (const Ownership& shards : division.shards) {
    if (division.across == Exchange::gather) {
      const std::int64_t words = message_words_by_owner(tensors, shards, 1, bits).front();
      relayed = direct = std::max(direct, (nodes - 1) * native::bytes_in(words));
      continue;
    }
    const LegBits legs = leg_bits(division.across, tensors, shards, nodes, bits);
    direct = std::max(direct, bytes_of_legs(tensors, shards, nodes, legs, false));
    relayed = std::max(relayed, bytes_of_legs(tensors, shards, nodes, legs, true));
  }
  // A third trip has its latency, so it must save a third of the bytes.
  const bool relays = 3 * relayed < 2 * direct;
  return {relays ? relayed : direct, in_node_bytes(division, tensors), relays};
}

Shard relayed_part(std::int64_t words, int members, int member) {
  const std::int64_t length = divide_up(words, members);
  return overlap_of({0, words}, {member * length, length});
}

Shard overlap_of(Shard one, Shard other) {
  const std::int64_t first = std::max(one.first, other.first);
  const std::int64_t end = std::min(one.first + one.elements, other.first + other.elements);
  return first < end ? Shard{first, end - first} : Shard{};
}

LegBits leg_bits(Exchange exchange, Tensors tensors, const Ownership& ownership, int owners, double bits) {
  if (exchange == Exchange::reduce_scatter) return {bits, 0};
  double allowed_bytes = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    for (const OwnedRange& shard : ownership[index])
      allowed_bytes += 3 * bits * tensors[index].share * static_cast<double>(shard.elements) / 8;
  }
  constexpr int trials = 8;
  const double ranks = std::max(owners, 8);
  for (int trial = trials;; --trial) {
    const double out =
        std::min(bits * (ranks - 1 + (1.0 * trial / trials)) / (ranks - 1), max_fixed_step_bits);
    const LegBits legs{out, std::min(1.875 * out, max_fixed_step_bits)};
    if (trial == 0 ||
        static_cast<double>(bytes_of_legs(tensors, ownership, owners, legs, false)) <= allowed_bytes)
      return legs;
  }
}

}  // namespace gradwire
