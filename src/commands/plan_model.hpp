#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gradwire/sharer.hpp"

namespace gradwire::commands {

/// A training job and its network. Rates are in bits a second, each way.
struct Setup {
  std::int64_t parameters = 0;
  std::int64_t ranks = 0;
  std::int64_t ranks_per_node = 1;
  bool cuda = true;  ///< GPUs over NCCL, or else one core a rank over MPI.
  bool shaping = true;
  double link = 0;       ///< A node's, which its ranks share.
  double node_link = 0;  ///< Each rank's, inside its node.
  double latency_ms = 0;
  double step_ms = 0;  ///< Without any exchange.
  double overlap = 0;  ///< The share of step_ms during which buckets can travel.
  /// A measured encode and decode of 2 at 1 bit. The built-in costs of local work are scaled to match it.
  std::optional<double> codec_ms;
};

struct Prediction {
  Route route;
  double bits = 0;
  std::int64_t memory_bytes = 0;  ///< Of one rank's Sharer.
  double local_ms = 0;            ///< Encoding and decoding, or packing and adding.
  double network_ms = 0;          ///< Latency included.
  double step_ms = 0;             ///< With what overlap leaves of both.

  /// In one bucket, with nothing to hide behind: what `bench exchange` measures.
  [[nodiscard]] double ms() const { return local_ms + network_ms; }
};

/// docs/program.md states the model.
class Model {
 public:
  explicit Model(const Setup& setup);

  [[nodiscard]] Route route(Exchange exchange, double bits) const;
  [[nodiscard]] Prediction predict(Exchange exchange, double bits) const;

 private:
  [[nodiscard]] double memory_per_element(const Route& route, double bits) const;
  [[nodiscard]] double local_ms(const Route& route, double bits, double buckets) const;
  [[nodiscard]] double transfer_ms(const Route& route) const;
  [[nodiscard]] double latency_ms(const Route& route) const;

  Setup setup_;
  std::vector<TensorSpec> sample_;
  double sampled_elements_ = 0;
  double shaping_bytes_ = 0;  ///< For the sample.
  std::vector<int> nodes_;
};

}  // namespace gradwire::commands
