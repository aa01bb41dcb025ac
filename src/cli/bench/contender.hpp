#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cli/bench/verification.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli::bench {

/// One way to combine the ranks' gradients, for one length: a row of `bench exchange`.
class Contender {
 public:
  Contender() = default;
  Contender(const Contender&) = delete;
  Contender& operator=(const Contender&) = delete;
  virtual ~Contender() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual Promise promise() const = 0;

  /// Collective, in place, and complete on return.
  virtual void exchange(View gradient, Stream stream) = 0;

  /// Totals so far. An all-reduce knows only its bytes, and gives those of a ring.
  [[nodiscard]] virtual SharerStats stats(Stream stream) = 0;

  /// Nothing if every result is exact.
  [[nodiscard]] virtual std::optional<ConstView> residual() { return std::nullopt; }

  /// Nothing if this rank gets all of the result.
  [[nodiscard]] virtual std::optional<Shard> shard() const { return std::nullopt; }

  // These two are null unless it is a Sharer.
  [[nodiscard]] virtual const Route* route() const { return nullptr; }
  [[nodiscard]] virtual const Budget* budget() const { return nullptr; }
};

/// Collective. A Sharer of one float32 tensor.
[[nodiscard]] std::unique_ptr<Contender> make_sharer(const std::shared_ptr<Transport>& transport,
                                                     std::int64_t elements, const SharerOptions& options);

/// The all-reduce of the library under the transport, whose ranks are those of MPI_COMM_WORLD. Only NCCL
/// takes bfloat16. MPI_Allreduce has no deadline of its own, so hold Job::guard_step.
[[nodiscard]] std::unique_ptr<Contender> make_all_reduce(Transport& transport, std::int64_t elements,
                                                         DType dtype);

}  // namespace gradwire::cli::bench
