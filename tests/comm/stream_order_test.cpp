#include "comm/tagged.hpp"
#include "support/stall.hpp"

namespace gradwire::test {
namespace {

using Streams = RanksTest;

/// The producer waits behind a spinning kernel, and the data is wiped right after the consumer has read it.
void expect_stream_order(Transport& transport, const char* call, Stream stream) {
  const Device gpu = transport.device();
  const Buffer source = upload(own_tag(transport, 1), gpu);
  const Buffer data = Buffer::zeros(gpu, DType::float32, transport.ranks());
  const Buffer result = Buffer::zeros(gpu, DType::float32, transport.ranks());
  // Allocations and first launches can wait for the whole GPU, which would hide a missing wait.
  call_collective(transport, call, data.view(), stream);
  transport.synchronize(stream);

  const Stall stall(gpu, Seconds(0.01 * (transport.rank() + 1)), stream);
  copy(source.view(), data.view(), stream);
  call_collective(transport, call, data.view(), stream);
  copy(data.view(), result.view(), stream);
  zero(data.view(), stream);
  transport.synchronize(stream);
  EXPECT_TRUE(stall.has_expired());
  EXPECT_EQ(download(result.view(), stream), all_tags(transport, 1));
}

TEST_P(Streams, OrderEveryCollective) {
  on_ranks([](Peer transport, Stream stream) {
    for (const char* call : {"all_gather", "all_to_all", "all_reduce"}) {
      SCOPED_TRACE(call);
      expect_stream_order(*transport, call, stream);
    }
  });
}

TEST_P(Streams, IncludeTheDefaultOne) {
  on_ranks([](Peer transport, Stream /*stream*/) { expect_working(*transport, nullptr); });
}

std::vector<RanksSetup> gpu_setups() {
  std::vector<RanksSetup> setups = launcher().setups;
  std::erase_if(setups, [](const RanksSetup& setup) { return !setup.device.is_cuda(); });
  return setups;
}

INSTANTIATE_TEST_SUITE_P(On, Streams, testing::ValuesIn(gpu_setups()), testing::PrintToStringParamName());

}  // namespace
}  // namespace gradwire::test
