#pragma once

#include <memory>
#include <variant>

#include "gradwire/sharer.hpp"
#include "share/meter.hpp"
#include "share/snapshot.hpp"

namespace gradwire {

/// Averages one bucket: local phases with collectives between them. Arguments have been checked.
class Exchanger {
 public:
  Exchanger() = default;
  Exchanger(const Exchanger&) = delete;
  Exchanger& operator=(const Exchanger&) = delete;
  virtual ~Exchanger() = default;

  /// In place, in stream order. It allocates nothing.
  virtual void run(std::span<const View> gradients, Stream stream) = 0;
};

/// A Sharer's state under one codec. Tensors go by their indices.
class Scheme {
 public:
  Scheme() = default;
  Scheme(const Scheme&) = delete;
  Scheme& operator=(const Scheme&) = delete;
  virtual ~Scheme() = default;

  [[nodiscard]] virtual const Route& route() const = 0;
  /// Only asked with reduce_scatter.
  [[nodiscard]] virtual Shard shard(std::size_t /*tensor*/, int /*rank*/) const { return {}; }

  /// Local. The exchanger may outlive the scheme, but not run then.
  [[nodiscard]] virtual std::unique_ptr<Exchanger> make_exchanger(std::span<const std::size_t> tensors) = 0;

  // In stream order, before a step's first bucket and after its last.
  virtual void open_step(Stream /*stream*/) {}
  virtual void close_step(Stream /*stream*/) {}

  // In stream order, between steps. They throw where they do not apply.
  virtual void applied(std::variant<float, ConstView> factors, Stream stream) = 0;
  virtual void roll_back(Stream stream) = 0;
  virtual void give_back(std::size_t tensor, ConstView result, Stream stream) = 0;
  /// Brings the residuals up to date with the last call of applied.
  virtual void settle(Stream /*stream*/) {}

  /// Throws what a finished step found wrong, without waiting.
  virtual void check() = 0;
  [[nodiscard]] virtual ConstView residual(std::size_t tensor) = 0;
  [[nodiscard]] virtual ConstView dropped(std::size_t tensor) = 0;

  // These wait for the stream.
  /// Fills in the steps, and what the codec knows.
  virtual void report(SharerStats& stats, Stream stream) = 0;
  [[nodiscard]] virtual std::int64_t steps(Stream stream) = 0;
  [[nodiscard]] virtual Snapshot snapshot(Stream stream) = 0;
  /// Throws ErrorCode::bad_message if resume could not take these histories.
  virtual void check_histories(const Snapshot& loaded) const = 0;
  /// Takes over the histories of a snapshot that was loaded.
  virtual void resume(const Snapshot& loaded, Stream stream) = 0;

  /// For a scheme whose snapshot has no residuals.
  virtual void make_residuals() {}
};

// The transport, the meter and the tensors must outlive the scheme.
std::unique_ptr<Scheme> make_native_scheme(Transport& transport, Meter& meter,
                                           std::span<const TensorSpec> tensors, std::span<const int> nodes,
                                           const SharerOptions& options);
/// Needs options.nd4j.
std::unique_ptr<Scheme> make_nd4j_scheme(Transport& transport, Meter& meter,
                                         std::span<const TensorSpec> tensors, const SharerOptions& options);

}  // namespace gradwire
