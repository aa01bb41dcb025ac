// Preloaded into a rank, which then sends itself the signal FAULT_SIGNAL at the moment FAULT_MOMENT. These
// moments are too short to hit from outside. With FAULT_LATE set, its last words come late.

#include <mpi.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "cli/environment.hpp"

namespace {

using gradwire::cli::environment;

void reach(const char* moment) {
  if (environment("FAULT_MOMENT") == moment) kill(getpid(), std::stoi(environment("FAULT_SIGNAL")));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  reach("start");
  return PMPI_Init_thread(argc, argv, required, provided);
}

int MPI_Comm_idup(MPI_Comm comm, MPI_Comm* newcomm, MPI_Request* request) {
  reach("connect");
  return PMPI_Comm_idup(comm, newcomm, request);
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's name is reserved.
int fdatasync(int descriptor) {
  reach("save");
  return static_cast<int>(syscall(SYS_fdatasync, descriptor));
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's name is reserved.
ssize_t writev(int descriptor, const iovec* parts, int count) {
  if (descriptor == STDERR_FILENO && !environment("FAULT_LATE").empty()) usleep(100'000);
  return syscall(SYS_writev, descriptor, parts, count);
}

int MPI_Finalize() {
  reach("exit");
  return PMPI_Finalize();
}
}
#pragma GCC visibility pop
