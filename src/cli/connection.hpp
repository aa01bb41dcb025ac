#pragma once

#include <memory>
#include <string>

#include "cli/flags.hpp"
#include "cli/job.hpp"
#include "cli/report.hpp"
#include "gradwire/transport.hpp"

namespace gradwire::cli {

/// Where the user wants a command to run.
struct Placement {
  std::string device = "auto";
  std::string transport = "auto";

  /// --device and --transport.
  void declare(Flags& flags);
};

/// Where it runs.
struct Connection {
  std::shared_ptr<Transport> transport;  ///< Its device() is this rank's device.
  int threads = 1;
  bool shared_gpu = false;  ///< Some GPU serves more than one rank.

  /// "2 ranks on cpu over mpi, 1 thread a rank".
  [[nodiscard]] std::string summary() const;

  /// Sets the JSON keys ranks, device, transport, threads and shared_gpu.
  void describe(Json& json) const;
};

/// Collective. Resolves "auto" alike on all ranks: GPUs if every rank has one, dealt out by the rank's place
/// on its host; NCCL if there are several ranks and no two share a GPU. Makes the GPU the current device.
[[nodiscard]] Connection connect(Job& job, const Placement& placement);

}  // namespace gradwire::cli
