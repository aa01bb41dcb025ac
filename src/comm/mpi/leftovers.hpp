#pragma once

#include <mpi.h>

#include <vector>

#include "gradwire/buffer.hpp"

// What transports leave with MPI, which cannot cancel a send. Nothing here waits for a peer.
namespace gradwire::comm {

/// Keeps `memory` until `transfers` have ended.
void leave_transfers(std::vector<MPI_Request> transfers, Buffer memory);

/// Keeps `comm` for a while, or for good if it `is_abandoned`, so that no other gets its stray messages.
/// It makes no call of MPI.
void leave_communicator(MPI_Comm comm, bool is_abandoned);

/// Discards what MPI has taken in for the communicators that were left, and frees what is no longer in use.
void clear_leftovers();

}  // namespace gradwire::comm
