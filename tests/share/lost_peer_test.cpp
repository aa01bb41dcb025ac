// What the survivors hold after a peer is lost, before any regroup.

#include "share/sharer_rig.hpp"
#include "support/temporary_folder.hpp"

namespace gradwire::test {
namespace {

class LostPeer : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam().is_cuda() && cuda_info().gpus.empty()) GTEST_SKIP() << cuda_info().why_unavailable;
  }
};

TEST_P(LostPeer, LeavesTheStateOfTheLastStepToTheSurvivors) {
  const TransportOptions where{GetParam(), test_timeout};
  for (const Exchange exchange : {Exchange::gather, Exchange::sharded}) {
    for (const Grouping& grouping : {Grouping{}, three_buckets()}) {
      run_threads(in_process_transports(3, where), [&](Peer transport, Stream stream) {
        SharerRig rig(transport, stream, model(3),
                      {.exchange = exchange, .track_dropped = true, .threads = 1});
        rig.group(grouping);
        Gradients source(Pattern::gaussian, *transport);
        static_cast<void>(rig.result_of(source.next(rig.size())));
        rig.sharer.applied(1.0F, stream);
        const std::vector<std::byte> before = rig.sharer.state(stream);
        if (transport->rank() == 2) return;

        EXPECT_THAT([&] { static_cast<void>(rig.result_of(source.next(rig.size()))); },
                    fails_with(ErrorCode::transport, ""));
        EXPECT_TRUE(rig.sharer.state(stream) == before);
        EXPECT_EQ(rig.sharer.stats(stream).steps, 1);
      });
    }
  }
}

TEST_P(LostPeer, InMidSaveLeavesTheStateToo) {
  const TemporaryFolder folder;
  run_threads(in_process_transports(3, {GetParam(), test_timeout}), [&](Peer transport, Stream stream) {
    Sharer sharer(transport, model(3));
    const std::vector<std::byte> before = sharer.state(stream);
    if (transport->rank() == 2) {
      comm::succeed_or_fail_together(*transport, [] {});  // A save begins with this collective.
      return;
    }
    EXPECT_THAT([&] { sharer.save(folder.path, {}, stream); }, fails_with(ErrorCode::transport, ""));
    EXPECT_TRUE(sharer.state(stream) == before);
  });
}

INSTANTIATE_TEST_SUITE_P(On, LostPeer, testing::Values(Device::cpu(), Device::cuda()),
                         [](const auto& device) { return device.param.is_cuda() ? "cuda" : "cpu"; });

}  // namespace
}  // namespace gradwire::test
