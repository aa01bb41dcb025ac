#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "comm/agreement.hpp"
#include "comm/nccl/staging.hpp"
#include "comm/pairs.hpp"
#include "comm/tagged.hpp"
#include "core/floats.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

using Transports = RanksTest;
using Bytes = std::vector<std::uint8_t>;

constexpr std::int64_t mebibyte = 1 << 20;
constexpr std::uint8_t fence = 0xEE;

/// Bytes a rank: none, odd counts, enough to leave MPI's eager path, and more than one staged piece.
std::vector<std::int64_t> part_sizes(int ranks) {
  return {0, 1, 7, 1021, mebibyte, comm::largest_part(ranks) + 5};
}

/// All parts in rank order, or only that of `owner`, between two fences that also spoil the alignment.
Bytes fenced_parts(int ranks, std::int64_t part, std::optional<int> owner) {
  Bytes bytes(static_cast<std::size_t>((ranks * part) + 2), fence);
  for (int rank = 0; rank < ranks; ++rank) {
    if (owner && rank != *owner) continue;
    for (std::int64_t i = 0; i < part; ++i) bytes[1 + (rank * part) + i] = (i + (37 * rank)) % 233;
  }
  return bytes;
}

/// Of such different sizes that the order of addition shows.
std::vector<float> terms_of(int rank, std::int64_t count) {
  std::minstd_rand random(rank + 1);
  std::vector<float> terms(static_cast<std::size_t>(count));
  for (float& term : terms) {
    const auto bits = static_cast<int>(random());
    term = static_cast<float>((bits % 20001) - 10000) / static_cast<float>(3 << (bits % 13));
  }
  return terms;
}

/// The first element that is not the sum in rank order, or `sums.size()`. NCCL picks its own order.
std::size_t first_wrong_sum(const Transport& transport, const std::vector<float>& sums) {
  std::vector<float> expected(sums.size());
  std::vector<float> magnitude(sums.size());
  for (int rank = 0; rank < transport.ranks(); ++rank) {
    const std::vector<float> terms = terms_of(rank, std::ssize(sums));
    for (std::size_t i = 0; i < sums.size(); ++i) {
      expected[i] += terms[i];
      magnitude[i] += std::abs(terms[i]);
    }
  }
  const float slack = transport.name() == "nccl"
                          ? static_cast<float>(transport.ranks()) * std::numeric_limits<float>::epsilon()
                          : 0;
  std::size_t i = 0;
  while (i < sums.size() && std::abs(sums[i] - expected[i]) <= slack * magnitude[i]) ++i;
  return i;
}

std::size_t hash_of(const std::vector<float>& values) {
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(values.data()), view_of(values).bytes()});
}

TEST_P(Transports, DescribeThemselves) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    EXPECT_EQ(transport->name(), GetParam().transport);
    EXPECT_EQ(transport->ranks(), ranks());
    EXPECT_EQ(transport->device(), device());
    EXPECT_EQ(transport->progress(), transport->name() == "nccl" ? Progress::queued : Progress::any_thread);
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    // MPI may leave out the domain.
    EXPECT_THAT(std::string(host.data()) + '.', testing::StartsWith(transport->host() + '.'));
  });
}

TEST_P(Transports, AllGatherFillsTheOtherPartsAndNothingElse) {
  on_ranks([](Peer transport, Stream stream) {
    for (const std::int64_t part : part_sizes(ranks())) {
      const Buffer data = upload(fenced_parts(ranks(), part, transport->rank()), device());
      transport->all_gather(data.view().slice(1, ranks() * part), stream);
      transport->synchronize(stream);
      EXPECT_TRUE(download<std::uint8_t>(data.view(), stream) == fenced_parts(ranks(), part, {})) << part;
    }
  });
}

TEST_P(Transports, AllToAllMovesWhatEachPairAgreesOn) {
  on_ranks([](Peer transport, Stream stream) {
    expect_all_to_all(*transport, stream, [](int /*from*/, int /*to*/) { return 0; });
    expect_all_to_all(*transport, stream, [](int from, int to) { return ((7 * from) + (33 * to)) % 40; });
    // Groups, of which one is idle; then one long message, in one direction, beside short ones.
    expect_all_to_all(*transport, stream, [](int from, int to) { return from / 2 == to / 2 ? 1021 : 0; });
    expect_all_to_all(*transport, stream,
                      [](int from, int to) { return from == 1 && to == 0 ? (5 * mebibyte) + 3 : to; });
  });
}

TEST_P(Transports, AllGatherHostIsCompleteOnReturn) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    for (const std::int64_t part : part_sizes(ranks())) {
      Bytes data = fenced_parts(ranks(), part, transport->rank());
      transport->all_gather_host(view_of(data).slice(1, ranks() * part));
      EXPECT_TRUE(data == fenced_parts(ranks(), part, {})) << part;
    }
  });
}

TEST_P(Transports, AllReduceGivesAllRanksTheSameSum) {
  on_ranks([](Peer transport, Stream stream) {
    const std::int64_t piece = ranks() * comm::largest_part(ranks()) / 4;
    for (const std::int64_t count : std::vector<std::int64_t>{0, 1, 7, 1021, mebibyte / 4, piece + 7}) {
      std::vector<float> values = terms_of(transport->rank(), count);
      values.insert(values.begin(), fence);
      values.push_back(fence);
      const Buffer data = upload(values, device());
      transport->all_reduce(data.view().slice(1, count), stream);
      transport->synchronize(stream);

      values = download(data.view(), stream);
      EXPECT_EQ(values.front(), fence);
      EXPECT_EQ(values.back(), fence);
      EXPECT_EQ(first_wrong_sum(*transport, {values.begin() + 1, values.end() - 1}), count);
      EXPECT_THAT(comm::gather_records(*transport, hash_of(values)), testing::Each(hash_of(values))) << count;
    }
  });
}

TEST_P(Transports, AllReduceSumsSixteenBitTypes) {
  on_ranks([](Peer transport, Stream stream) {
    // Both types hold these whole numbers and their sums exactly. MPI takes two rounds for so many.
    constexpr int elements = 2'200'001;
    const auto check = [&]<class T>(T /*type*/, DType dtype) {
      std::vector<T> values(elements);
      for (int index = 0; index < elements; ++index)
        values[index] = narrow<T>(static_cast<float>((index % 7) - transport->rank()));
      const View on_host{static_cast<void*>(values.data()), elements, dtype, Device::cpu()};
      const Buffer sums = Buffer::copy_of(on_host, device());
      transport->all_reduce(sums.view(), stream);
      transport->synchronize(stream);
      copy(sums.view(), on_host, stream);
      transport->synchronize(stream);
      int wrong = 0;
      for (int index = 0; index < elements; ++index) {
        const int sum = (ranks() * (index % 7)) - (ranks() * (ranks() - 1) / 2);
        wrong += widen(values[index]) == static_cast<float>(sum) ? 0 : 1;
      }
      EXPECT_EQ(wrong, 0) << name_of(dtype);
    };
    check(Float16{}, DType::float16);
    check(BFloat16{}, DType::bfloat16);
  });
}

TEST_P(Transports, AllToAllSendsOneViewToAllPeers) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t part = 70'001;
    const Buffer data = upload(fenced_parts(ranks(), part, transport->rank()), device());
    call_collective(*transport, "all_to_all", data.view().slice(1, ranks() * part), stream);
    transport->synchronize(stream);
    EXPECT_TRUE(download<std::uint8_t>(data.view(), stream) == fenced_parts(ranks(), part, {}));
  });
}

TEST_P(Transports, AllocateNothingAfterReserve) {
  on_ranks([](Peer transport, Stream stream) {
    const Buffer data = Buffer::zeros(device(), DType::float32, ranks() * 1001);
    const GatherViews views(*transport, data.view().slice(0, ranks() * 500));
    transport->reserve(data.view().bytes());
    // Buffers are counted for the whole process, so no rank may be setting up while another counts.
    const auto wait_for_all = [&] { static_cast<void>(comm::gather_records(*transport, 0)); };
    wait_for_all();
    const std::int64_t buffers = buffer_allocations();
    const std::int64_t objects = heap_allocations();
    transport->all_gather(data.view(), stream);
    transport->all_to_all(views.sent, views.received, stream);
    transport->all_reduce(data.view(), stream);
    transport->all_reduce(data.view().slice(0, data.size() - 1), stream);
    transport->synchronize(stream);
    EXPECT_EQ(heap_allocations(), objects);
    EXPECT_EQ(buffer_allocations(), buffers);
  });
}

TEST_P(Transports, ABadArgumentIsRefusedAndDoesNoHarm) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr auto invalid = ErrorCode::invalid_argument;
    const Buffer data = Buffer::zeros(device(), DType::float32, ranks());
    View elsewhere = data.view();
    elsewhere.device = Device::cuda(7);
    const View null{nullptr, ranks(), DType::float32, device()};
    EXPECT_THAT([&] { transport->all_gather(elsewhere, stream); }, fails_with(invalid, "not on cuda:7"));
    EXPECT_THAT([&] { transport->all_gather_host(elsewhere); }, fails_with(invalid, "needs data on cpu"));
    EXPECT_THAT([&] { transport->all_reduce(data.view().as_bytes(), stream); }, fails_with(invalid, "uint8"));
    EXPECT_THAT([&] { transport->all_reduce(null, stream); }, fails_with(invalid, "was given a view"));
    EXPECT_THAT([&] { transport->all_to_all({}, {}, stream); }, fails_with(invalid, "0 sent and 0 received"));
    const auto receive_from_all = [&](View view) {
      return [&, view] {
        transport->all_to_all(std::vector<ConstView>(ranks()), std::vector(ranks(), view), stream);
      };
    };
    EXPECT_THAT(receive_from_all(data.view()), fails_with(invalid, "empty views for its own rank"));
    EXPECT_THAT(receive_from_all(elsewhere), fails_with(invalid, "not on cuda:7"));
    EXPECT_THAT(receive_from_all(null), fails_with(invalid, "was given a view"));
    if (ranks() > 1) {
      EXPECT_THAT([&] { transport->all_gather(data.view().slice(0, 1), stream); },
                  fails_with(invalid, "equal parts"));
    }
    expect_working(*transport, stream);
  });
}

GRADWIRE_ON_ALL_TRANSPORTS(Transports);

TEST(Staging, APieceFitsAnIntAtAnyRankCount) {
  for (const int ranks : {1, 3, 64, 32768, 1'000'000}) {
    EXPECT_GT(comm::largest_part(ranks), 0);
    EXPECT_EQ(comm::largest_part(ranks) % 4, 0);
    EXPECT_LE(ranks * comm::largest_part(ranks), std::numeric_limits<int>::max());
  }
}

}  // namespace
}  // namespace gradwire::test
