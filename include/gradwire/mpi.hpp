#pragma once

#include <mpi.h>

#include <memory>
#include <string>

#include "gradwire/transport.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

struct MpiOptions {
  /// Hands MPI addresses in GPU memory, where it otherwise gets pinned host memory. It is the same on all
  /// ranks, and needs a GPU and an MPI that reports CUDA support. With UCX, that needs CUDA support too.
  bool gpu_buffers = false;
};

/// Collective. A transport on a private copy of `comm`. If a rank cannot use its device, all ranks throw.
///
/// The caller initialises and finalises MPI, and may destroy the transport afterwards. Under
/// MPI_THREAD_SERIALIZED or higher any thread may use it, otherwise only MPI's main thread. After a timeout
/// end the job with MPI_Abort, because MPI_Finalize would wait for the missing rank.
[[nodiscard]] std::shared_ptr<Transport> mpi_transport(MPI_Comm comm, TransportOptions options = {},
                                                       MpiOptions mpi_options = {});

struct MpiInfo {
  std::string version;      ///< Such as "Open MPI v4.1.4".
  bool cuda_aware = false;  ///< Whether MpiOptions::gpu_buffers can be used.
};

/// Safe to call before MPI_Init, when cuda_aware says only how the library was built.
[[nodiscard]] MpiInfo mpi_info();

}  // namespace gradwire

#pragma GCC visibility pop
