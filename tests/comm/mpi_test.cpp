#include <algorithm>
#include <array>
#include <thread>

#include "comm/mpi/communicator.hpp"
#include "comm/mpi/transport.hpp"
#include "comm/pairs.hpp"
#include "comm/tagged.hpp"
#include "core/fail.hpp"
#include "gradwire/nccl.hpp"
#include "support/heap_counter.hpp"
#include "support/ranks_mpi.hpp"

namespace {
int largest_send = 0;
int freed_communicators = 0;
}  // namespace

// MPI's profiling interface shows what the transport asks of MPI.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): each MPI has its own names.
int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  largest_send = std::max(largest_send, count);
  return PMPI_Isend(data, count, type, peer, tag, comm, request);
}

int MPI_Comm_free(MPI_Comm* comm) {
  ++freed_communicators;
  return PMPI_Comm_free(comm);
}

// Runs under mpirun with 3 ranks, after plain MPI_Init.
namespace gradwire::test {
namespace {

constexpr TransportOptions patient{.timeout = test_timeout};
constexpr auto invalid = ErrorCode::invalid_argument;

/// More transports than there are places for ended communicators.
void start_and_end_many() {
  for (int start = 0; start < 20; ++start) static_cast<void>(mpi_transport(MPI_COMM_WORLD, patient));
}

TEST(Mpi, InfoNamesTheLibraryInOneLine) {
  EXPECT_THAT(mpi_info().version, testing::MatchesRegex("([^,: \t\n]+ )+v?[0-9][^,: \t\n]*( .+)?"));
  EXPECT_EQ(comm::short_version("Open MPI v4.1.4, package: Debian OpenMPI, ident: 4.1.4"), "Open MPI v4.1.4");
  EXPECT_EQ(comm::short_version("MPICH Version:      4.3.2\nMPICH Release date: unknown\n"), "MPICH 4.3.2");
  EXPECT_EQ(comm::short_version("MPICH Version:\t3.4.1\n"), "MPICH 3.4.1");
}

TEST(Mpi, RanksAreThoseOfTheCallersCommunicator) {
  const bool alone = world_rank() == 1;
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, alone ? 1 : 0, -world_rank(), &part);
  const auto transport = mpi_transport(part, patient);
  MPI_Comm_free(&part);
  EXPECT_EQ(transport->ranks(), alone ? 1 : 2);
  EXPECT_EQ(transport->rank(), world_rank() == 0 ? 1 : 0);
  expect_working(*transport, nullptr);
}

TEST(Mpi, TheCallersErrorHandlerStays) {
  const auto transport = mpi_transport(MPI_COMM_WORLD, patient);
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
  EXPECT_EQ(handler, MPI_ERRORS_ARE_FATAL);
  MPI_Errhandler_free(&handler);
}

TEST(Mpi, ABadStartNamesTheCause) {
  EXPECT_THAT([] { return mpi_transport(MPI_COMM_NULL); }, fails_with(invalid, "MPI_COMM_NULL"));
  const Device device = world_rank() == 1 ? Device::cuda(99) : Device::cpu();
  EXPECT_THAT([&] { return mpi_transport(MPI_COMM_WORLD, {device, test_timeout}); },
              fails_with(ErrorCode::unavailable, "rank 1: cuda:99 is unavailable"));
}

TEST(Mpi, AnotherThreadIsRefusedWithoutThreadSupport) {
  const auto transport = mpi_transport(MPI_COMM_WORLD, patient);
  EXPECT_EQ(transport->progress(), Progress::one_thread);
  std::thread([&] {
    EXPECT_THAT([&] { transport->all_gather_host({}); }, fails_with(invalid, "MPI_THREAD_SERIALIZED"));
  }).join();
  expect_working(*transport, nullptr);
}

TEST(Mpi, ReserveCoversTheFirstCalls) {
  const auto transport = mpi_transport(MPI_COMM_WORLD, patient);
  const Buffer data = Buffer::zeros(Device::cpu(), DType::float32, 3 << 20);
  transport->reserve(data.view().bytes());
  const std::int64_t before = heap_allocations();
  transport->all_gather(data.view(), nullptr);
  transport->all_reduce(data.view(), nullptr);
  EXPECT_EQ(heap_allocations(), before);
}

TEST(Mpi, ReserveCoversAnAllToAllOfAnyShape) {
  const auto transport = comm::mpi_transport_in_pieces(MPI_COMM_WORLD, patient, 64);
  std::vector<std::uint8_t> data(1001);
  std::vector<ConstView> sent(3);
  std::vector<View> received(3);
  if (world_rank() == 0) sent = {{}, view_of(data), view_of(data).slice(0, 5)};
  if (world_rank() != 0) received[0] = view_of(data).slice(0, world_rank() == 1 ? 1001 : 5);
  transport->reserve(sent[1].bytes() + sent[2].bytes() + received[0].bytes());
  const std::int64_t before = heap_allocations() + buffer_allocations();
  transport->all_to_all(sent, received, nullptr);
  EXPECT_EQ(heap_allocations() + buffer_allocations(), before);
}

TEST(Mpi, MessagesAreSplitAtThePieceLimit) {
  const auto transport = comm::mpi_transport_in_pieces(MPI_COMM_WORLD, patient, 64);
  largest_send = 0;
  for (const int bytes : {1, 63, 64, 65, 1023, 1024, 1025, 10'007}) {
    expect_all_to_all(*transport, nullptr, [&](int from, int to) { return bytes * ((from + (2 * to)) % 4); });
  }
  std::vector<float> values(3 * 1001);
  std::iota(values.begin(), values.end(), 0.0F);
  std::vector<float> sums = values;
  for (float& sum : sums) sum *= 3;
  transport->all_reduce(view_of(values), nullptr);
  EXPECT_EQ(values, sums);
  if (world_rank() != 0) std::fill_n(values.begin(), 1001, 0.0F);
  transport->all_gather(view_of(values), nullptr);
  EXPECT_EQ(values, sums);
  EXPECT_EQ(largest_send, 64);
}

// MPI gives a freed communicator's number to the next one, if all ranks have the same numbers free.
// So this comes before the tests in which only some ranks fail.
TEST(Mpi, WhatIsSentToARankThatHasLeftReachesNoLaterTransport) {
  std::array<MPI_Comm, 2> pairs{};  // Rank 2 with rank 0, and with rank 1.
  for (int partner = 0; partner < 2; ++partner) {
    MPI_Comm_split(MPI_COMM_WORLD, world_rank() == 1 - partner ? MPI_UNDEFINED : 0, 0, &pairs.at(partner));
  }
  auto first = world_rank() != 1 ? mpi_transport(pairs[0], {.timeout = Seconds(1)}) : nullptr;
  if (world_rank() == 2) first.reset();
  const auto second = world_rank() != 0 ? mpi_transport(pairs[1], patient) : nullptr;
  MPI_Barrier(MPI_COMM_WORLD);
  if (first) {
    std::vector<float> data(2, -1);
    EXPECT_THAT([&] { first->all_gather(view_of(data), nullptr); },
                fails_with(ErrorCode::timeout, "all_gather"));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  if (second) expect_working(*second, nullptr);
  for (MPI_Comm& pair : pairs) {
    if (pair != MPI_COMM_NULL) MPI_Comm_free(&pair);
  }
}

TEST(Mpi, AReceiverNoticesAnotherSize) {
  for (const int bytes : {3, 5}) {
    const auto transport = mpi_transport(MPI_COMM_WORLD, patient);
    std::vector<std::uint8_t> data(5);
    std::vector<ConstView> sent(3);
    std::vector<View> received(3);
    if (world_rank() == 0) sent[1] = view_of(data).slice(0, bytes);
    if (world_rank() == 1) received[0] = view_of(data).slice(0, 4);
    const auto call = [&] { transport->all_to_all(sent, received, nullptr); };
    if (world_rank() == 1) {
      EXPECT_THAT(call, fails_with(ErrorCode::mismatch, "rank 1 expected 4 bytes from rank 0"));
    } else {
      call();
    }
  }
}

TEST(Mpi, NcclGivesAllRanksTheReasonThatItIsUnavailable) {
  const std::string why = nccl_info().why_unavailable;
  if (why.empty()) GTEST_SKIP() << "NCCL is available";
  const auto unavailable = fails_with(ErrorCode::unavailable, why);
  EXPECT_THAT([] { return nccl_transport(MPI_COMM_WORLD); }, unavailable);
  EXPECT_THAT([] { return nccl_transport(MPI_COMM_WORLD, {Device::cuda()}); }, unavailable);
  EXPECT_THAT([] { return nccl_transport(NcclId{}, 0, 1, {Device::cuda()}); }, unavailable);
  EXPECT_THAT(make_nccl_id, unavailable);
}

TEST(Mpi, ARankThatComesAfterTheTimeoutCannotReachTheCallersMemory) {
  MPI_Barrier(MPI_COMM_WORLD);
  auto transport = mpi_transport(MPI_COMM_WORLD, {.timeout = Seconds(1)});
  std::vector<float> data = own_tag(*transport, 1);
  const bool late = world_rank() == 2;
  if (!late) {
    EXPECT_THAT([&] { transport->all_gather(view_of(data), nullptr); },
                fails_with(ErrorCode::timeout,
                           concat("rank ", world_rank(), " of 3 waited 1 s for rank 2 in all_gather")));
    expect_refusal(*transport, view_of(data));
    transport.reset();
  }
  const std::vector<float> before = data;
  MPI_Barrier(MPI_COMM_WORLD);
  // The barriers drive the abandoned collective, which now completes.
  if (late) transport->all_gather(view_of(data), nullptr);
  MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_EQ(data, late ? all_tags(*transport, 1) : before);
}

TEST(Mpi, LaterStartsFreeWhatWasSentInVain) {
  const Buffer data = Buffer::zeros(Device::cpu(), DType::uint8, 3 << 21);
  // Rank 2 comes too late, or it has left before the others send.
  const auto heap_after_a_loss = [&](bool has_left) {
    MPI_Barrier(MPI_COMM_WORLD);
    auto transport = mpi_transport(MPI_COMM_WORLD, {.timeout = Seconds(1)});
    if (has_left && world_rank() == 2) transport.reset();
    for (const bool is_turn : {world_rank() != 2, world_rank() == 2}) {
      MPI_Barrier(MPI_COMM_WORLD);
      if (!is_turn || !transport) continue;
      // Over TCP the others have sent all of the first one.
      const auto gather_twice = [&] {
        for (int round = 0; round < 2; ++round) transport->all_gather(data.view(), nullptr);
      };
      EXPECT_THAT(gather_twice, fails_with(ErrorCode::timeout, "all_gather"));
      transport.reset();
    }
    start_and_end_many();
    return heap_bytes();
  };
  const std::int64_t warm = heap_after_a_loss(false);
  EXPECT_LE(heap_after_a_loss(false), warm + (64 << 10));
  EXPECT_LE(heap_after_a_loss(true), warm + (128 << 10));
}

TEST(Mpi, TheStartHasADeadline) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  const auto start = [&] { return mpi_transport(comm, {.timeout = Seconds(0.1)}); };
  if (world_rank() != 2) {
    EXPECT_THAT(start, fails_with(ErrorCode::timeout, "MPI_Comm_idup"));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  // Completes the abandoned copy, so that MPI can be finalised. The peers have gone all the same.
  if (world_rank() == 2) {
    EXPECT_THAT(start, fails_with(ErrorCode::timeout, "rank 2 of 3"));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

// The last test, since it ends MPI.
TEST(Mpi, FinalizeFreesTheWaitingCommunicatorsAndATransportOutlivesIt) {
  start_and_end_many();
  auto transport = mpi_transport(MPI_COMM_WORLD, patient);
  expect_working(*transport, nullptr);
  freed_communicators = 0;
  MPI_Finalize();
  EXPECT_EQ(freed_communicators, 16);
  const auto too_late = fails_with(ErrorCode::unavailable, "MPI_Finalize");
  EXPECT_THAT([&] { transport->all_gather_host({}); }, too_late);
  EXPECT_THAT([] { return mpi_transport(MPI_COMM_WORLD); }, too_late);
  transport.reset();
}

}  // namespace
}  // namespace gradwire::test
