#include <nccl.h>
#include <pthread.h>

#include <atomic>

#include "comm/calls.hpp"
#include "comm/contexts/fixture.hpp"
#include "core/deadline.hpp"
#include "gradwire/nccl.hpp"
#include "support/ranks.hpp"

// A stand-in for NCCL, which moves no data, but uses and sets the current GPU as NCCL does.
// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter): NCCL's names.
struct ncclComm {
  int gpu = 0;
};

namespace {

std::atomic<int> loaded_version = NCCL_VERSION_CODE;
std::atomic<ncclResult_t> async_error = ncclSuccess;
std::atomic<int> communicators = 0;
std::atomic<ncclComm_t> newest = nullptr;
std::atomic<bool> abort_hangs = false;

ncclResult_t enqueue(const char* call) {
  gradwire::test::node::note_work(call);
  return ncclSuccess;
}

/// NCCL notes the calling thread's GPU, works on the communicator's, and then sets the noted one.
ncclResult_t end(const char* call, ncclComm_t comm) {
  int noted = 0;
  cudaGetDevice(&noted);
  cudaSetDevice(comm->gpu);
  enqueue(call);
  cudaSetDevice(noted);
  delete comm;
  --communicators;
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = loaded_version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  uniqueId->internal[0] = 1;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int, ncclUniqueId, int, ncclConfig_t*) {
  ++communicators;
  newest = *comm = new ncclComm;
  cudaGetDevice(&(*comm)->gpu);
  return enqueue(__func__);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* asyncError) {
  *asyncError = async_error;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "a peer is lost"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return enqueue(__func__); }
ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return enqueue(__func__);
}
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return enqueue(__func__);
}
ncclResult_t ncclAllGather(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) {
  return enqueue(__func__);
}
ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                           cudaStream_t) {
  return enqueue(__func__);
}
ncclResult_t ncclCommFinalize(ncclComm_t) { return enqueue(__func__); }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return end(__func__, comm); }
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  EXPECT_TRUE(gradwire::poll_until(gradwire::test::test_timeout, [] { return !abort_hangs; }));
  return end(__func__, comm);
}
// NOLINTEND(readability-identifier-naming, readability-named-parameter)

namespace gradwire::test {

TEST_P(Contexts, OfAnNcclTransportAndTheThreadThatClosesIt) {
  const Buffer data = Buffer::zeros(named, DType::float32, 3);
  use_and_drop([&] {
    auto transport = nccl_transport(make_nccl_id(), 1, 3, {named, test_timeout});
    for (const char* call : collectives) call_collective(*transport, call, data.view(), nullptr);
    transport->synchronize(nullptr);
    return transport;
  });
  EXPECT_EQ(communicators, 0);
}

TEST_P(Contexts, OfAnNcclTransportThatTheWatchdogAborts) {
  const auto transport = nccl_transport(make_nccl_id(), 1, 3, {named, test_timeout});
  async_error = ncclRemoteError;
  EXPECT_TRUE(poll_until(test_timeout, [] { return communicators == 0; }));
  async_error = ncclSuccess;
  EXPECT_THAT([&] { transport->check(nullptr); }, fails_with(ErrorCode::transport, "a peer is lost"));
  expect_kept(1);  // The counter of collectives.
}

TEST(NcclEnd, BuffersOutlastAnAbortThatHangs) {
  ASSERT_NO_FATAL_FAILURE(start_afresh());
  const int before = node::resources();
  auto transport = nccl_transport(make_nccl_id(), 1, 3, {Device::cuda(), test_timeout});
  abort_hangs = true;
  async_error = ncclRemoteError;
  transport.reset();
  EXPECT_EQ(node::resources(), before + 3);
  async_error = ncclSuccess;
  abort_hangs = false;
  EXPECT_TRUE(poll_until(test_timeout, [] { return communicators == 0; }));
}

TEST(NcclEnd, BuffersOutlastAnAbortThatGetsNoThread) {
  ASSERT_NO_FATAL_FAILURE(start_afresh());
  const int before = node::resources();
  auto transport = nccl_transport(make_nccl_id(), 1, 3, {Device::cuda(), test_timeout});
  pthread_attr_t usual{};
  pthread_attr_t impossible{};
  pthread_getattr_default_np(&usual);
  pthread_attr_init(&impossible);
  pthread_attr_setstacksize(&impossible, std::size_t{1} << 60U);
  ASSERT_EQ(pthread_setattr_default_np(&impossible), 0);
  async_error = ncclRemoteError;
  transport.reset();
  pthread_setattr_default_np(&usual);
  async_error = ncclSuccess;
  EXPECT_EQ(node::resources(), before + 3);
  ASSERT_EQ(communicators, 1);
  ncclCommAbort(newest);
}

TEST(NcclStart, RanksThatTakeTheirCurrentGpusMakeNoOtherContext) {
  ASSERT_NO_FATAL_FAILURE(start_afresh());
  run_threads(in_process_transports(3), [](Peer peers, Stream /*stream*/) {
    cudaSetDevice(peers->rank() + 1);
    EXPECT_EQ(detail::start_nccl(*peers, std::nullopt, test_timeout)->device(),
              Device::cuda(peers->rank() + 1));
  });
  EXPECT_THAT(node::contexts(), testing::ElementsAre(testing::Key(1), testing::Key(2), testing::Key(3)));
}

TEST(NcclStart, RanksThatChoseNoGpuAreToldHowBeforeAnyHasAContext) {
  ASSERT_NO_FATAL_FAILURE(start_afresh());
  run_threads(in_process_transports(3), [](Peer peers, Stream /*stream*/) {
    EXPECT_THAT([&] { return detail::start_nccl(*peers, std::nullopt, test_timeout); },
                fails_with(ErrorCode::invalid_argument, "its own in options.device"));
  });
  EXPECT_THAT(node::contexts(), testing::IsEmpty());
}

TEST(NcclStart, AnOldLibraryIsRefusedByItsVersion) {
  for (const auto& [code, text] : {std::pair{22606, "2.26.6"}, {21805, "2.18.5"}, {2708, "2.7.8"}}) {
    loaded_version = code;
    EXPECT_THAT(nccl_info().why_unavailable, testing::HasSubstr(text));
    const auto refused = fails_with(ErrorCode::unavailable, "needs 2.27 or newer");
    EXPECT_THAT(make_nccl_id, refused);
    EXPECT_THAT([] { return nccl_transport(NcclId{}, 0, 1, {Device::cuda()}); }, refused);
  }
  loaded_version = 22700;
  EXPECT_EQ(nccl_info().why_unavailable, "");
  loaded_version = NCCL_VERSION_CODE;
}

}  // namespace gradwire::test
