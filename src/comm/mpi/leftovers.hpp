#pragma once

#include <mpi.h>

#include <vector>

#include "gradwire/buffer.hpp"

// What failed transports leave with MPI, which cannot cancel a send. Nothing here waits for a peer.
namespace gradwire::comm {

/// Keeps `memory` until `transfers` have ended.
void leave_transfers(std::vector<MPI_Request> transfers, Buffer memory);

/// Never frees `comm`, so that no later communicator gets its stray messages. It makes no call of MPI.
void leave_communicator(MPI_Comm comm);

/// Begins to receive the messages that wait on `comm`, so that their senders can free them.
void discard_messages(MPI_Comm comm);

/// Discards what has come for the communicators that were left, and frees the memory of ended transfers.
void clear_leftovers();

}  // namespace gradwire::comm
