#pragma once

#include "gradwire/mpi.hpp"

namespace gradwire::comm {

/// mpi_transport, with the most bytes that go into one MPI call. They are the same on all ranks and fit an
/// int.
[[nodiscard]] std::shared_ptr<Transport> mpi_transport_in_pieces(MPI_Comm comm, TransportOptions options,
                                                                 int piece_bytes);

}  // namespace gradwire::comm
