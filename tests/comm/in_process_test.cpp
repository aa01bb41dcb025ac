#include <unistd.h>

#include <cmath>
#include <fstream>
#include <limits>

#include "comm/in_process/rendezvous.hpp"
#include "comm/tagged.hpp"
#include "core/fail.hpp"

namespace gradwire::test {
namespace {

using InProcess = DeviceTest;

TEST_P(InProcess, AMissingRankIsNamedAndEndsTheTransport) {
  std::vector transports = in_process_transports(3, {device(), Seconds(device().is_cuda() ? 1 : 0.2)});
  const std::shared_ptr late = transports.back();
  transports.pop_back();
  const Buffer data = Buffer::zeros(device(), DType::float32, 9);
  run_threads(std::move(transports), [&](Peer transport, Stream stream) {
    const View mine = data.view().slice(3 * transport->rank(), 3);
    EXPECT_THAT([&] { transport->all_gather(mine, stream); }, fails_with(ErrorCode::timeout, "rank 2"));
    expect_refusal(*transport, mine);
  });
  EXPECT_THAT([&] { late->all_gather(data.view().slice(6, 3), stream()); },
              fails_with(ErrorCode::timeout, "rank 2"));
}

TEST_P(InProcess, RanksThatStandStillAreNamedInEveryCollective) {
  const Buffer data = Buffer::zeros(device(), DType::float32, 4);
  for (const char* call : collectives) {
    const std::vector transports =
        in_process_transports(4, {device(), Seconds(device().is_cuda() ? 0.2 : 0.01)});
    EXPECT_THAT([&] { call_collective(*transports[1], call, data.view(), stream()); },
                fails_with(ErrorCode::timeout, "s for ranks 0, 2 and 3"));
    expect_refusal(*transports[1], data.view());
  }
}

TEST_P(InProcess, ADestroyedRankFailsTheOthersAtOnce) {
  for (const char* call : collectives) {
    run_threads(in_process_transports(3, {device(), test_timeout}), [&](Peer transport, Stream stream) {
      expect_working(*transport, stream);
      if (transport->rank() == 1) return;
      const Buffer data = Buffer::zeros(device(), DType::float32, 3);
      EXPECT_THAT([&] { call_collective(*transport, call, data.view(), stream); },
                  fails_with(ErrorCode::transport, "rank 1 was destroyed"));
      expect_refusal(*transport, data.view());
    });
  }
}

TEST_P(InProcess, UnequalSizesFailAllRanksAndChangeNothing) {
  run_threads(in_process_transports(3, {device(), test_timeout}), [](Peer transport, Stream stream) {
    const Buffer data = upload<float>({1, 2}, device());
    EXPECT_THAT([&] { transport->all_reduce(data.view().slice(0, transport->rank() == 2 ? 0 : 2), stream); },
                fails_with(ErrorCode::mismatch, "8 bytes, but rank 2 called all_reduce with 0 bytes"));
    EXPECT_THAT(download(data.view(), stream), testing::ElementsAre(1, 2));
  });
}

TEST_P(InProcess, UnequalCallsFailAllRanks) {
  run_threads(in_process_transports(3, {device(), test_timeout}), [](Peer transport, Stream stream) {
    const Buffer data = Buffer::zeros(device(), DType::float32, 3);
    const auto call = transport->rank() == 1 ? &Transport::all_gather : &Transport::all_reduce;
    EXPECT_THAT([&] { (*transport.*call)(data.view(), stream); },
                fails_with(ErrorCode::mismatch, "but rank 1 called all_gather"));
  });
}

TEST_P(InProcess, UnequalCountsFailAllRanks) {
  run_threads(in_process_transports(3, {device(), test_timeout}), [](Peer transport, Stream stream) {
    const Buffer data = Buffer::zeros(device(), DType::float32, 3);
    std::vector<View> received(3);
    if (transport->rank() == 2) received[0] = data.view();
    EXPECT_THAT(
        [&] { transport->all_to_all(std::vector<ConstView>(3), received, stream); },
        fails_with(ErrorCode::mismatch, "rank 2 expected 12 bytes from rank 0 in all_to_all, which sent 0"));
  });
}

TEST_P(InProcess, RoundsDoNotMix) {
  run_threads(in_process_transports(5, {device(), test_timeout}), [](Peer transport, Stream stream) {
    const Buffer data(device(), DType::float32, 5);
    for (int round = 0; round < 200; ++round) {
      const std::vector<float> mine = own_tag(*transport, static_cast<float>(round));
      copy(view_of(mine), data.view(), stream);
      (*transport.*(round % 3 == 0 ? &Transport::all_gather : &Transport::all_reduce))(data.view(), stream);
      ASSERT_EQ(download(data.view(), stream), all_tags(*transport, static_cast<float>(round)));
    }
  });
}

GRADWIRE_ON_ALL_DEVICES(InProcess);

TEST(InProcessStart, BadOptionsNameTheCause) {
  constexpr auto invalid = ErrorCode::invalid_argument;
  EXPECT_THAT([] { return in_process_transports(0); }, fails_with(invalid, "at least 1 rank"));
  for (const int ranks : {65'537, std::numeric_limits<int>::max()}) {
    EXPECT_THAT([&] { return in_process_transports(ranks); }, fails_with(invalid, "at most 65536 ranks"));
  }
  for (const double seconds : {0.0, -1.0, std::nan(""), HUGE_VAL}) {
    EXPECT_THAT([&] { return in_process_transports(2, {.timeout = Seconds(seconds)}); },
                fails_with(invalid, "timeout"));
  }
  EXPECT_THAT([] { return in_process_transports(2, {Device::cuda(99)}); },
              fails_with(ErrorCode::unavailable, "cuda:99"));
}

std::int64_t resident_bytes() {
  std::int64_t mapped_pages = 0;
  std::int64_t resident_pages = 0;
  EXPECT_TRUE(std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages);
  return resident_pages * getpagesize();
}

TEST(InProcessStart, MemoryIsLinearInTheRanks) {
  constexpr std::int64_t bytes_a_rank = 16 << 10;  // With room for a sanitizer's.
  for (const int ranks : {4096, 65'536}) {
    const std::int64_t before = resident_bytes();
    const std::vector transports = in_process_transports(ranks);
    ASSERT_LT(resident_bytes() - before, bytes_a_rank * ranks);
    EXPECT_EQ(transports.back()->rank(), ranks - 1);
  }
}

TEST(Rendezvous, WorkThatFailsOnOneRankFailsAll) {
  comm::Rendezvous rendezvous(3, test_timeout);
  run_threads(in_process_transports(3), [&](Peer transport, Stream /*stream*/) {
    const auto work = [&] {
      if (transport->rank() == 1) fail(ErrorCode::device, "broken");
    };
    EXPECT_THAT([&] { rendezvous.attend(transport->rank(), {"call"}, work); },
                fails_with(ErrorCode::device, "rank 1: broken"));
  });
}

}  // namespace
}  // namespace gradwire::test
