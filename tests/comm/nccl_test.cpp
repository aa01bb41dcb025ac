#include <cstdlib>
#include <thread>

#include "comm/tagged.hpp"
#include "core/cuda/runtime.hpp"
#include "gradwire/nccl.hpp"
#include "support/graph.hpp"
#include "support/ranks_mpi.hpp"
#include "support/stall.hpp"

// Runs under mpirun with 3 ranks.
namespace gradwire::test {
namespace {

constexpr Device first_gpu = Device::cuda();
constexpr auto invalid = ErrorCode::invalid_argument;

using Nccl = RanksTest;

NcclId distributed_id() {
  NcclId id = world_rank() == 0 ? make_nccl_id() : NcclId{};
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  return id;
}

/// A buffer for each collective.
struct Step {
  explicit Step(Transport& on)
      : transport(on),
        gathered(first_gpu, DType::float32, on.ranks()),
        exchanged(first_gpu, DType::float32, on.ranks()),
        summed(first_gpu, DType::float32, on.ranks()) {}

  void fill(float first, Stream stream) const {
    const std::vector<float> mine = own_tag(transport, first);
    copy(view_of(mine), gathered.view(), stream);
    copy(view_of(mine), exchanged.view(), stream);
    copy(view_of(mine), summed.view(), stream);
    transport.synchronize(stream);
  }

  void queue(Stream stream) const {
    transport.all_gather(gathered.view(), stream);
    call_collective(transport, "all_to_all", exchanged.view(), stream);
    transport.all_reduce(summed.view(), stream);
  }

  void expect_results(float first, Stream stream) const {
    transport.synchronize(stream);
    EXPECT_EQ(download(gathered.view(), stream), all_tags(transport, first));
    EXPECT_EQ(download(exchanged.view(), stream), all_tags(transport, first));
    EXPECT_EQ(download(summed.view(), stream), all_tags(transport, first));
  }

  Transport& transport;
  Buffer gathered;
  Buffer exchanged;
  Buffer summed;
};

TEST_P(Nccl, CallsReturnWhileTheGpuIsBusy) {
  on_ranks([](Peer transport, Stream stream) {
    const Step step(*transport);
    step.fill(1, stream);
    Stall stall(first_gpu, Seconds(10), stream);
    step.queue(stream);
    EXPECT_FALSE(stall.has_expired());
    stall.release();
    step.expect_results(1, stream);
  });
}

TEST_P(Nccl, CallsReplayFromAGraph) {
  on_ranks([](Peer transport, Stream stream) {
    const Step step(*transport);
    const Graph graph(stream, cudaStreamCaptureModeGlobal, [&] {
      step.queue(stream);
      std::this_thread::sleep_for(Seconds(0.2));  // The watchdog looks in meanwhile.
    });
    for (const float first : {10.0F, 20.0F}) {
      step.fill(first, stream);
      graph.replay();
      step.expect_results(first, stream);
    }
  });
}

TEST_P(Nccl, AHostGatherMayFollowPendingWork) {
  on_ranks([](Peer transport, Stream stream) {
    const Step step(*transport);
    step.fill(1, stream);
    const Stall stall(first_gpu, Seconds(0.05), stream);
    step.queue(stream);
    std::vector<float> tags = own_tag(*transport, 5);
    transport->all_gather_host(view_of(tags));
    EXPECT_EQ(tags, all_tags(*transport, 5));
    step.expect_results(1, stream);
  });
}

TEST_P(Nccl, RefusesThePerThreadStream) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    EXPECT_THAT([&] { transport->all_reduce({}, cudaStreamPerThread); },
                fails_with(invalid, "cudaStreamPerThread"));
  });
}

TEST_P(Nccl, StartsFromADistributedId) {
  const auto transport = nccl_transport(distributed_id(), 2 - world_rank(), 3, {first_gpu, test_timeout});
  EXPECT_EQ(transport->rank(), 2 - world_rank());
  expect_working(*transport, OwnedStream(first_gpu).get());
}

TEST_P(Nccl, StartsOnTheCurrentDevice) {
  const auto transport = nccl_transport(MPI_COMM_SELF);
  EXPECT_EQ(transport->device(), first_gpu);
  expect_working(*transport, nullptr);
}

TEST_P(Nccl, ABadStartNamesTheCause) {
  EXPECT_THAT([] { return nccl_transport({}, 3, 3, {first_gpu}); }, fails_with(invalid, "no rank 3 among 3"));
  EXPECT_THAT([] { return nccl_transport({}, 0, 3, {first_gpu}); }, fails_with(invalid, "id is empty"));
  const Device chosen = world_rank() == 1 ? Device::cpu() : first_gpu;
  EXPECT_THAT([&] { return nccl_transport(MPI_COMM_WORLD, {chosen, test_timeout}); },
              fails_with(invalid, "rank 1: NCCL needs a GPU"));
}

TEST_P(Nccl, TwoRanksOnOneGpuAreNamed) {
  const char* const host_id = std::getenv("NCCL_HOSTID");
  ASSERT_NE(host_id, nullptr);
  const std::string saved = host_id;
  if (world_rank() != 1) setenv("NCCL_HOSTID", "shared", 1);
  EXPECT_THAT([] { return nccl_transport(MPI_COMM_WORLD); },
              fails_with(invalid, "ranks 0 and 2 are on the same GPU"));
  setenv("NCCL_HOSTID", saved.c_str(), 1);
}

TEST_P(Nccl, WorkThatTheStreamHasNotReachedIsNotOverdue) {
  constexpr Seconds timeout{6};
  const OwnedStream stream(first_gpu);
  const auto transport = nccl_transport(MPI_COMM_WORLD, {first_gpu, timeout});
  const Step step(*transport);
  step.fill(1, stream.get());
  const Stall stall(first_gpu, timeout + Seconds(1), stream.get());
  step.queue(stream.get());
  gpu::check(cudaStreamSynchronize(stream.get()), "cudaStreamSynchronize");
  step.expect_results(1, stream.get());
}

INSTANTIATE_TEST_SUITE_P(On, Nccl, testing::Values(RanksSetup{"nccl", first_gpu, 3}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace gradwire::test
