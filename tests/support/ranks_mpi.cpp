#include "support/ranks_mpi.hpp"

#include <cstdlib>
#include <map>

#include "core/fail.hpp"
#include "gradwire/nccl.hpp"
#include "support/exit_status.hpp"
#include "support/ranks.hpp"

namespace gradwire::test {
namespace {

/// By the label of their setup. NCCL is slow to start, so a transport serves all tests until one fails.
using Transports = std::map<std::string, std::shared_ptr<Transport>>;

void run_in_this_process(Transports& transports, const RanksSetup& setup, const RankBody& body) {
  std::shared_ptr<Transport>& transport = transports[label_of(setup)];
  if (!transport) {
    const TransportOptions options{setup.device, test_timeout};
    transport = setup.transport == "nccl" ? nccl_transport(MPI_COMM_WORLD, options)
                                          : mpi_transport(MPI_COMM_WORLD, options);
  }
  run_rank(transport, body);

  int failed = testing::Test::HasFailure() ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  if (failed == 0) return;
  transport.reset();
  if (!testing::Test::HasFailure()) ADD_FAILURE() << "another rank failed";
}

std::shared_ptr<Transport> split_processes(Transport& world, bool is_member, Seconds timeout) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, is_member ? 0 : MPI_UNDEFINED, 0, &comm);
  if (!is_member) return nullptr;
  const TransportOptions options{world.device(), timeout};
  auto transport = world.name() == "nccl" ? nccl_transport(comm, options) : mpi_transport(comm, options);
  MPI_Comm_free(&comm);
  return transport;
}

/// Each process poses as a host of its own, and NCCL's sockets stay on loopback.
void let_nccl_ranks_share_a_gpu() {
  setenv("NCCL_HOSTID", concat("gradwire-test-", world_rank()).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_RAS_ENABLE", "0", 1);
}

}  // namespace

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

int world_size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

int run_tests_in_world(int argc, char** argv, int thread_level) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, thread_level, &provided);
  let_nccl_ranks_share_a_gpu();
  if (world_rank() != 0) GTEST_FLAG_SET(brief, true);
  Transports transports;
  const int size = world_size();
  launcher() = {
      .setups = {{"mpi", Device::cpu(), size}, {"mpi", Device::cuda(), size}, {"nccl", Device::cuda(), size}},
      .run = [&](const RanksSetup& setup,
                 const RankBody& body) { run_in_this_process(transports, setup, body); },
      .split = split_processes};
  testing::InitGoogleTest(&argc, argv);
  const int status = exit_status(RUN_ALL_TESTS());
  launcher() = {};
  transports.clear();
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized == 0) MPI_Finalize();
  return status;
}

}  // namespace gradwire::test
