#include <string_view>

#include "support/exit_status.hpp"
#include "support/ranks_mpi.hpp"

/// Ranks are threads, or with --mpi as the first argument the processes that mpirun started.
int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "--mpi") {
    return gradwire::test::run_tests_in_world(argc, argv);
  }
  testing::InitGoogleTest(&argc, argv);
  return gradwire::test::exit_status(RUN_ALL_TESTS());
}
