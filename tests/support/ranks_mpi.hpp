#pragma once

#include "gradwire/mpi.hpp"

namespace gradwire::test {

[[nodiscard]] int world_rank();
[[nodiscard]] int world_size();

/// Initialises MPI, quietens all ranks but the first, and lets NCCL's ranks share one GPU over loopback.
/// Call it before GoogleTest starts.
void join_world(int& argc, char**& argv);

/// Makes RanksTest run one rank in each process of MPI_COMM_WORLD, runs the tests, and finalises MPI.
/// Returns the exit status.
int run_tests_in_world(int& argc, char** argv);

}  // namespace gradwire::test
