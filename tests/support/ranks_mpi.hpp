#pragma once

#include "gradwire/mpi.hpp"

namespace gradwire::test {

[[nodiscard]] int world_rank();
[[nodiscard]] int world_size();

/// Initialises MPI and runs the tests, with one rank of RanksTest in each process. Returns the exit status.
int run_tests_in_world(int argc, char** argv, int thread_level);

}  // namespace gradwire::test
