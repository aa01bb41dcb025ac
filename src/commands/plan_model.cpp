#include "commands/plan_model.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "share/shaping/stage.hpp"

namespace gradwire::commands {
namespace {

/// The share of a link's rate that is left after the headers of TCP/IP, and of MPI or NCCL.
constexpr double payload_share = 0.95;
/// Bits a second that one core can send over TCP while it receives as many.
constexpr double tcp_rate_of_a_core = 6e9;
/// PyTorch DDP's 25 MiB.
constexpr double bucket_elements = 25 << 18;

/// Nanoseconds an element, as measured by `bench codec`, `bench exchange` and `bench step` on heavy-tailed
/// float32 data.
struct Costs {
  double encode = 0;
  double fill = 0;             ///< A decode writes its result once,
  double message = 0;          ///< walks each message,
  double message_per_bit = 0;  ///< and takes longer for a fuller one.
  double return_per_bit = 0;   ///< To decode what sharded returns, for each bit of the budget.
  double copy = 0;
  double add = 0;
  double call_ms = 0;  ///< An encode and a decode, beyond their data.
  double shaping = 0;  ///< All that a step does around the exchange, for matrices.
  double shaping_call_ms = 0;

  [[nodiscard]] double decode(double messages, double bits) const {
    return fill + (messages * (message + (message_per_bit * bits)));
  }

  /// The local work of an exchange of one level among `ranks`.
  [[nodiscard]] double of(Exchange exchange, double ranks, double bits) const {
    if (exchange == Exchange::dense) return (2 * copy) + (add * (ranks - 1) / ranks);
    if (exchange == Exchange::gather) return encode + decode(ranks, bits);
    // The owner sums its shard's messages and adds its own gradient.
    return encode + ((decode(ranks - 1, bits) + copy) / ranks) + fill + (return_per_bit * bits);
  }
};

constexpr Costs h100{.encode = 0.0043,
                     .fill = 0.001,
                     .message = 0.00006,
                     .message_per_bit = 0.00028,
                     .return_per_bit = 0.00062,
                     .copy = 0.0027,
                     .add = 0,  // NCCL adds while it sends.
                     .call_ms = 0.035,
                     .shaping = 0.041,
                     .shaping_call_ms = 0.17};
constexpr Costs cpu_core{.encode = 1.6,
                         .fill = 0.4,
                         .message = 0.03,
                         .message_per_bit = 0.28,
                         .return_per_bit = 1.1,
                         .copy = 0.9,
                         .add = 0.6,
                         .call_ms = 0.02,
                         .shaping = 16};

/// A transformer of that size, about 100 times as wide as deep, or its first layers if they already give each
/// rank a fair share: dealing out the rest would take seconds. What whole layers leave is the embedding.
std::vector<TensorSpec> sample_of_transformer(std::int64_t parameters, std::int64_t ranks) {
  const std::int64_t width = 64 * std::lround(std::cbrt(static_cast<double>(parameters) * 100 / 12) / 64);
  const std::int64_t layer = (12 * width * width) + (13 * width);
  std::vector<TensorSpec> tensors;
  std::int64_t taken = 0;
  const auto take = [&](std::int64_t elements, std::vector<std::int64_t> shape = {}) {
    tensors.push_back({std::to_string(tensors.size()), elements, DType::float32, std::move(shape)});
    taken += elements;
  };
  while (width > 0 && taken + layer < parameters) {
    if (taken > std::max(ranks << 22, std::int64_t{1} << 30)) return tensors;
    for (const std::int64_t matrix : {3, 1, 4, 4}) take(matrix * width * width, {matrix * width, width});
    for (const std::int64_t bias_or_norm : {3, 1, 4, 1, 1, 1, 1, 1}) take(bias_or_norm * width);
  }
  if (const std::int64_t words = width > 0 ? (parameters - taken) / width : 0)
    take(words * width, {words, width});
  if (taken < parameters) take(parameters - taken);
  return tensors;
}

/// Bytes an element of the residual and of rollback's copy. docs/budget.md has these figures and the next.
constexpr double residual_bytes = 8;

/// The state, which has a bit for each element of a matrix and exists twice, and one bucket's scratch.
double shaping_bytes(const TensorSpec& tensor) {
  const shaping::Geometry geometry(tensor);
  std::int64_t floats = geometry.is_matrix() ? tensor.elements / 32 : 0;
  for (const shaping::Axis& axis : geometry.axes) floats += axis.scales + axis.entries();
  return sizeof(float) * static_cast<double>((2 * floats) + shaping::scratch_elements(geometry) +
                                             shaping::pooled_elements(geometry));
}

/// Bytes an element of the messages and sums of one level. On a GPU each leg's coder has scratch too.
double exchange_bytes(Exchange exchange, double ranks, double bits, bool cuda) {
  const double message = bits / 8;
  const auto scratch = [cuda](double its_message) { return cuda ? 0.09 + its_message : 0; };
  if (exchange == Exchange::gather) return (ranks * message) + scratch(message);
  const double returned = 1.875 * message;
  return (2 * message) + returned + scratch(message) + scratch(returned) + ((4 + (1.1 * bits)) / ranks);
}

double ms_to_send(double bytes, double bits_a_second) {
  return 8e3 * bytes / (payload_share * bits_a_second);
}

}  // namespace

Model::Model(const Setup& setup)
    : setup_(setup),
      sample_(sample_of_transformer(setup.parameters, setup.ranks)),
      nodes_(static_cast<std::size_t>(setup.ranks)) {
  setup_.ranks_per_node = std::min(setup.ranks_per_node, setup.ranks);
  for (const TensorSpec& tensor : sample_) {
    sampled_elements_ += static_cast<double>(tensor.elements);
    shaping_bytes_ += shaping_bytes(tensor);
  }
  for (std::int64_t rank = 0; rank < setup.ranks; ++rank) {
    nodes_[rank] = static_cast<int>(rank / setup_.ranks_per_node);
  }
}

Route Model::route(Exchange exchange, double bits) const {
  Route route = plan_route(sample_, nodes_, {.bits = bits, .exchange = exchange, .shaping = setup_.shaping});
  for (std::int64_t* bytes : {&route.bytes_sent, &route.in_node_bytes}) {
    *bytes = std::llround(static_cast<double>(*bytes) *
                          (static_cast<double>(setup_.parameters) / sampled_elements_));
  }
  return route;
}

Prediction Model::predict(Exchange exchange, double bits) const {
  Prediction prediction{.route = route(exchange, bits), .bits = exchange == Exchange::dense ? 32 : bits};
  const Route& taken = prediction.route;
  const double transfer = transfer_ms(taken);
  const double latency = latency_ms(taken);
  prediction.memory_bytes =
      std::llround(memory_per_element(taken, bits) * static_cast<double>(setup_.parameters));
  prediction.local_ms = local_ms(taken, bits, 1);
  prediction.network_ms = transfer + latency;

  // Local work competes with the backward pass, so only the network can hide, and not for the last bucket.
  const double buckets = std::ceil(static_cast<double>(setup_.parameters) / bucket_elements);
  const double network = transfer + (buckets * latency);
  const double hidden = std::min(network, setup_.overlap * setup_.step_ms) * (buckets - 1) / buckets;
  const double in_buckets = local_ms(taken, bits, buckets) + network - hidden;
  prediction.step_ms = setup_.step_ms + std::min(in_buckets, prediction.ms());
  return prediction;
}

double Model::memory_per_element(const Route& route, double bits) const {
  if (route.exchange == Exchange::dense) return sizeof(float);
  const double kept = residual_bytes + (route.shaped ? shaping_bytes_ / sampled_elements_ : 0);
  const auto ranks = static_cast<double>(setup_.ranks);
  if (route.exchange != Exchange::two_level)
    return kept + exchange_bytes(route.exchange, ranks, bits, setup_.cuda);
  // A rank has all stripes in float32, and its own stripe once more from each neighbour.
  const auto in_node = static_cast<double>(setup_.ranks_per_node);
  const double stripes = sizeof(float) * (2 - (1 / in_node));
  return kept + stripes + (exchange_bytes(route.across_nodes, ranks / in_node, bits, setup_.cuda) / in_node);
}

double Model::local_ms(const Route& route, double bits, double buckets) const {
  const Costs& costs = setup_.cuda ? h100 : cpu_core;
  const auto time_of = [&](double each, double calls) {
    return (each * static_cast<double>(setup_.parameters) / 1e6) + (calls * costs.call_ms);
  };
  const auto shaping_ms = [&](bool shaped, double calls) {
    return shaped ? time_of(costs.shaping, 0) + (calls * costs.shaping_call_ms) : 0;
  };
  const double of_two = time_of(costs.of(Exchange::gather, 2, 1), 1) + shaping_ms(setup_.shaping, 1);
  const double scale = setup_.codec_ms ? *setup_.codec_ms / of_two : 1;
  const double around = shaping_ms(route.shaped, buckets);
  const auto ranks = static_cast<double>(setup_.ranks);
  const double calls = buckets * (route.across_nodes == Exchange::sharded ? 2 : 1);
  if (route.exchange != Exchange::two_level)
    return scale * (around + time_of(costs.of(route.exchange, ranks, bits), calls));
  const auto in_node = static_cast<double>(setup_.ranks_per_node);
  const double across = costs.of(route.across_nodes, ranks / in_node, bits) / in_node;
  return scale * (around + time_of(costs.of(Exchange::dense, in_node, bits) + across, calls + buckets));
}

double Model::transfer_ms(const Route& route) const {
  if (setup_.ranks == 1) return 0;
  const auto ranks = static_cast<double>(setup_.ranks);
  const auto in_node = static_cast<double>(setup_.ranks_per_node);
  const auto bytes = static_cast<double>(route.bytes_sent);
  const double link = setup_.cuda ? setup_.link : std::min(setup_.link, in_node * tcp_rate_of_a_core);
  if (route.exchange == Exchange::two_level) {
    return ms_to_send(in_node * bytes, link) +
           ms_to_send(static_cast<double>(route.in_node_bytes), setup_.node_link);
  }
  // A ring leaves each node once. Otherwise each rank sends straight to each peer.
  const bool ring = setup_.cuda && route.exchange != Exchange::sharded;
  const double to_neighbours = ring ? std::min(1.0, in_node - 1) : (in_node - 1) / (ranks - 1);
  const double over_link = ring ? std::min(1.0, ranks - in_node) : in_node * (1 - to_neighbours);
  return std::max(ms_to_send(over_link * bytes, link), ms_to_send(to_neighbours * bytes, setup_.node_link));
}

double Model::latency_ms(const Route& route) const {
  const double nodes =
      std::ceil(static_cast<double>(setup_.ranks) / static_cast<double>(setup_.ranks_per_node));
  const int legs = route.across_nodes == Exchange::gather ? 1 : 2;
  return legs * std::ceil(std::log2(nodes)) * setup_.latency_ms;
}

}  // namespace gradwire::commands
