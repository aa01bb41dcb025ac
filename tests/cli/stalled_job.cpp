// The last rank fails while the others wait for it in a collective that is not the Job's.

#include <mpi.h>

#include "cli/job.hpp"

int main() {
  gradwire::cli::Job job;
  if (job.rank() == job.ranks() - 1) job.fail("the disk is gone", 1);
  MPI_Barrier(MPI_COMM_WORLD);
  return 0;
}
