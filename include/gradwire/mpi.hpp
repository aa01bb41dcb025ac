#pragma once

#include <mpi.h>

#include <memory>
#include <string>

#include "gradwire/transport.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

/// Collective. A transport on a private copy of `comm`. If a rank cannot use its device, all ranks throw.
///
/// The caller initialises and finalises MPI, and may destroy the transport afterwards. Under
/// MPI_THREAD_SERIALIZED or higher any thread may use it, otherwise only MPI's main thread. GPU data goes
/// through pinned memory unless MPI is CUDA-aware. After a timeout end the job with MPI_Abort, because
/// MPI_Finalize would wait for the missing rank.
[[nodiscard]] std::shared_ptr<Transport> mpi_transport(MPI_Comm comm, TransportOptions options = {});

struct MpiInfo {
  std::string version;  ///< Such as "Open MPI v4.1.4".
  bool cuda_aware = false;
};

/// Safe to call before MPI_Init, when cuda_aware says only how the library was built.
[[nodiscard]] MpiInfo mpi_info();

}  // namespace gradwire

#pragma GCC visibility pop
