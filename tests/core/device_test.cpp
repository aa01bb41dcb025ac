#include "core/deadline.hpp"
#include "support/devices.hpp"

namespace gradwire::test {
namespace {

TEST(Device, AMissingGpuIsNamedWithTheReason) {
  const CudaInfo info = cuda_info();
  EXPECT_NE(info.gpus.empty(), info.why_unavailable.empty());
  EXPECT_THAT([] { require_available(Device::cuda(4096)); },
              fails_with(ErrorCode::unavailable, "cuda:4096 is unavailable: " + info.why_unavailable));
}

TEST(Deadline, EndsAWaitThatNeverFinishes) {
  EXPECT_FALSE(poll_until(Seconds(0.03), [] { return false; }));
  int calls = 0;
  EXPECT_TRUE(poll_until(Seconds(60), [&] { return ++calls == 3; }));
}

using Streams = DeviceTest;

TEST_P(Streams, OnlyAGpuHasOne) { EXPECT_EQ(stream() != nullptr, device().is_cuda()); }

GRADWIRE_ON_ALL_DEVICES(Streams);

}  // namespace
}  // namespace gradwire::test
