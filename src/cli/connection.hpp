#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cli/flags.hpp"
#include "cli/job.hpp"
#include "cli/report.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli {

/// Where the user wants a command to run.
struct Placement {
  std::string device = "auto";
  std::string transport = "auto";
  double timeout = default_timeout.count();    ///< In seconds.
  std::optional<std::int64_t> ranks_per_node;  ///< Without it, a node is a host.

  /// --device, --transport, --timeout and --ranks-per-node.
  void declare(Flags& flags);

 private:
  /// Makes the GPU that connect will choose current, if the launcher's variables tell which. A CUDA-aware MPI
  /// ties itself to the GPU that is current when it starts.
  void claim_gpu_early() const;
};

/// Where it runs.
struct Connection {
  std::shared_ptr<Transport> transport;  ///< Its device() is this rank's device.
  int threads = 1;
  bool crowded = false;     ///< Some host has more ranks than cores.
  bool shared_gpu = false;  ///< Some GPU serves more than one rank.
  std::optional<int> node;  ///< This rank's, if --ranks-per-node was given.

  /// `options` with this rank's threads and node.
  [[nodiscard]] SharerOptions place(SharerOptions options) const;

  /// "2 ranks on cpu over mpi, 1 thread a rank".
  [[nodiscard]] std::string summary() const;

  /// Sets the JSON keys ranks, device, transport, threads and shared_gpu.
  void describe(Json& json) const;
};

/// Collective. Resolves "auto" alike on all ranks: GPUs if every rank has one, dealt out by the rank's place
/// on its host; NCCL if there are several ranks and no two share a GPU. Makes the GPU the current device.
[[nodiscard]] Connection connect(Job& job, const Placement& placement);

}  // namespace gradwire::cli
