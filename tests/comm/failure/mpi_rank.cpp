#include <unistd.h>

#include <iostream>
#include <thread>

#include "comm/failure/rank.hpp"
#include "gradwire/buffer.hpp"
#include "gradwire/mpi.hpp"

// Usage, under mpirun: mpi_rank_test FOLDER stopped|killed SECONDS
namespace gradwire::test {
namespace {

/// The victim meets its fate in the midst of large transfers. The survivors then try every collective, each
/// on a transport that has not failed yet, and a new start.
void run(const Folder& folder, const std::string& fate, Seconds timeout) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const Buffer data = Buffer::zeros(Device::cpu(), DType::float32, job_ranks << 20);
  std::vector<std::shared_ptr<Transport>> transports(collectives.size());
  folder.post(concat("pid.", rank), concat(getpid()));
  MPI_Barrier(MPI_COMM_WORLD);
  for (auto& transport : transports) transport = mpi_transport(MPI_COMM_WORLD, {.timeout = timeout});
  MPI_Barrier(MPI_COMM_WORLD);
  folder.post(concat("started.", rank), "yes");
  if (rank == victim) {
    std::thread([fate] {
      std::this_thread::sleep_for(Seconds(0.05));
      meet_fate(fate);
    }).detach();
  }

  for (std::size_t index = 0; index < collectives.size(); ++index) {
    report(folder, collectives[index], rank, [&] {
      while (true) call_collective(*transports[index], collectives[index], data.view(), nullptr);
    });
    transports[index].reset();
  }
  report(folder, "start", rank, [&] { return mpi_transport(MPI_COMM_WORLD, {.timeout = timeout}); });
  folder.meet("end", rank, victim);
}

}  // namespace
}  // namespace gradwire::test

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  try {
    if (argc != 4) return 2;
    gradwire::test::run(gradwire::test::Folder(argv[1]), argv[2], gradwire::Seconds(std::stod(argv[3])));
    MPI_Abort(MPI_COMM_WORLD, gradwire::test::survivor_status);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 1;
}
