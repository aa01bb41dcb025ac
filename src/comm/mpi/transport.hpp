#pragma once

#include "gradwire/mpi.hpp"

namespace gradwire::comm {

/// mpi_transport, with the most bytes that a collective in stream order puts into one MPI call. They are the
/// same on all ranks.
[[nodiscard]] std::shared_ptr<Transport> mpi_transport_in_pieces(MPI_Comm comm, TransportOptions options,
                                                                 int piece_bytes);

}  // namespace gradwire::comm
