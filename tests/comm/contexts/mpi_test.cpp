#include <dlfcn.h>

#include <algorithm>
#include <set>

#include "comm/contexts/fixture.hpp"
#include "comm/pairs.hpp"
#include "gradwire/mpi.hpp"
#include "support/ranks_mpi.hpp"

namespace {

/// What the transport has given MPI.
struct Given {
  std::set<cudaMemoryType> memory;
  std::set<int> current_gpus;
  int most_bytes = 0;
};

std::optional<Given> given;
bool reports_cuda = false;

void note(const void* data, int bytes) {
  if (!given) return;
  given->current_gpus.insert(gradwire::test::node::current());
  given->most_bytes = std::max(given->most_bytes, bytes);
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, data);
  given->memory.insert(attributes.type);
}

}  // namespace

// The stand-in's GPU memory is the host's, so any MPI can pose as a CUDA-aware one.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-identifier-naming): MPI's
// names.
extern "C" int MPIX_Query_cuda_support() { return reports_cuda ? 1 : 0; }

int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  note(data, count);
  return PMPI_Isend(data, count, type, peer, tag, comm, request);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  note(data, count);
  return PMPI_Irecv(data, count, type, peer, tag, comm, request);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)

// Runs under mpirun with 3 ranks, on the GPUs 1 to 3.
namespace gradwire::test {
namespace {

using testing::ElementsAre;

class MpiOnGpus : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(start_afresh());
    reports_cuda = true;
    switch_support(true);
  }

  void TearDown() override { switch_support(false); }

  /// False unless the MPI has Open MPI's setting.
  static bool switch_support(bool on) {
    auto* const setting = static_cast<bool*>(dlsym(RTLD_DEFAULT, "opal_cuda_support"));
    if (setting != nullptr) *setting = on;
    return setting != nullptr;
  }

  static Device gpu() { return Device::cuda(world_rank() + 1); }

  static std::shared_ptr<Transport> start(MpiOptions options, Device device = gpu()) {
    return mpi_transport(MPI_COMM_WORLD, {device, test_timeout}, options);
  }

  /// Checks the data, and that MPI was called with the rank's GPU current.
  static Given exchange(MpiOptions options) {
    auto transport = start(options);
    given.emplace();
    expect_all_to_all(*transport, nullptr, [](int from, int to) { return (from + to) * 700'001; });
    const Given seen = std::exchange(given, std::nullopt).value_or(Given{});
    transport.reset();
    EXPECT_THAT(seen.current_gpus, ElementsAre(gpu().index));
    EXPECT_THAT(node::contexts(), ElementsAre(testing::Key(gpu().index)));
    return seen;
  }
};

TEST_F(MpiOnGpus, GetsPinnedMemoryByDefaultWhateverItReports) {
  const Given seen = exchange({});
  EXPECT_THAT(seen.memory, ElementsAre(cudaMemoryTypeHost));
  EXPECT_EQ(seen.most_bytes, 63 << 10);
}

TEST_F(MpiOnGpus, GetsLargePiecesOfGpuMemoryOnRequest) {
  EXPECT_TRUE(mpi_info().cuda_aware);
  const Given seen = exchange({.gpu_buffers = true});
  EXPECT_THAT(seen.memory, ElementsAre(cudaMemoryTypeDevice));
  EXPECT_EQ(seen.most_bytes, 1 << 20);
}

TEST_F(MpiOnGpus, TheBuffersOfAFailedTransportAreKeptOnlyIfTheGpuIsStuck) {
  const Buffer data = Buffer::zeros(gpu(), DType::float32, 3 << 16);
  for (const std::string_view awaited : {"a peer", "a copy", "the stream"}) {
    SCOPED_TRACE(awaited);
    const int before = node::resources();
    MPI_Barrier(MPI_COMM_WORLD);
    auto transport = mpi_transport(MPI_COMM_WORLD, {gpu(), Seconds(2)});
    const bool is_stuck = node::is_stuck = awaited != "a peer";
    if (world_rank() != 1) {
      transport->reserve(data.view().bytes());
      const auto wait = [&] {
        awaited == "the stream" ? transport->synchronize(nullptr)
                                : transport->all_reduce(data.view(), nullptr);
      };
      EXPECT_THAT(wait, fails_with(ErrorCode::timeout, " 2 s"));
    }
    node::is_stuck = false;
    MPI_Barrier(MPI_COMM_WORLD);
    transport.reset();
    MPI_Barrier(MPI_COMM_WORLD);
    start({});
    EXPECT_EQ(node::resources(), before + (is_stuck && world_rank() != 1 ? 2 : 0));
  }
}

TEST_F(MpiOnGpus, AllRanksRefuseGpuBuffersThatOneCannotUse) {
  const Device device = world_rank() == 2 ? Device::cpu() : gpu();
  EXPECT_THAT([&] { return start({.gpu_buffers = true}, device); },
              fails_with(ErrorCode::invalid_argument, "rank 2: gpu_buffers needs a GPU"));
  EXPECT_THAT([] { return start({.gpu_buffers = world_rank() == 1}); },
              fails_with(ErrorCode::mismatch, "rank 1 sets gpu_buffers, and rank 0 does not"));
  reports_cuda = world_rank() != 1;
  EXPECT_THAT([] { return start({.gpu_buffers = true}); },
              fails_with(ErrorCode::unavailable, "rank 1: gpu_buffers needs a CUDA-aware MPI"));
}

TEST_F(MpiOnGpus, SupportThatIsBuiltInButSwitchedOffIsNone) {
  if (!switch_support(false)) GTEST_SKIP() << "this MPI has no such setting";
  EXPECT_FALSE(mpi_info().cuda_aware);
  EXPECT_THAT([] { return start({.gpu_buffers = true}); },
              fails_with(ErrorCode::unavailable, "OMPI_MCA_opal_cuda_support=1"));
}

}  // namespace
}  // namespace gradwire::test
