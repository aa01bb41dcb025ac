#include <string_view>

#include "support/exit_status.hpp"
#include "support/ranks_mpi.hpp"

/// Ranks are threads, or with --mpi as the first argument the processes that mpirun started.
/// --mpi-serialized is the same, but lets any thread call MPI.
int main(int argc, char** argv) {
  const std::string_view mode = argc > 1 ? argv[1] : "";
  if (mode == "--mpi") return gradwire::test::run_tests_in_world(argc, argv, MPI_THREAD_SINGLE);
  if (mode == "--mpi-serialized")
    return gradwire::test::run_tests_in_world(argc, argv, MPI_THREAD_SERIALIZED);
  testing::InitGoogleTest(&argc, argv);
  return gradwire::test::exit_status(RUN_ALL_TESTS());
}
