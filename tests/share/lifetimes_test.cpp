// The residuals outlast the plan and the exchangers: a new transport, another budget, a lost peer.

#include "share/balance.hpp"
#include "share/internals.hpp"
#include "support/forwarding_transport.hpp"
#include "support/temporary_folder.hpp"

namespace gradwire::test {
namespace {

using detail::SharerInternals;

using NewPlans = RanksTest;

TEST_P(NewPlans, KeepTheResidualsInPlaceAndTheBucketsValid) {
  on_ranks([](Peer transport, Stream stream) {
    for (SharerOptions options : each_exchange_and_codec(*transport)) {
      // Under these two, the budget also decides which elements a rank sends or gets.
      if (options.exchange == Exchange::two_level || options.exchange == Exchange::reduce_scatter) continue;
      SCOPED_TRACE(way_of(options));
      options.track_dropped = true;
      options.rebalance = false;  // It would take from the budget for the small tensors.
      auto first = std::make_shared<ForwardingTransport>(transport);
      const std::weak_ptr<Transport> first_lives = first;
      SharerRig rig(first, stream, model(ranks()), options);
      first.reset();
      rig.group(options.nd4j ? Grouping{{0, 1, 2, 3, 4}} : three_buckets());
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      const auto bytes_of_a_step = [&] {
        const std::int64_t before = rig.sharer.stats(stream).bytes_sent;
        Floats values = source.next(rig.size());
        balance.average(values);
        return static_cast<double>(rig.sharer.stats(stream).bytes_sent - before);
      };
      const double at_one_bit = bytes_of_a_step();

      for (const double bits : {options.nd4j ? 1.0 : 4.0, options.nd4j ? 1.0 : 0.5}) {
        const Floats residuals = rig.residuals();
        const void* place = rig.sharer.residual("embedding").data;
        SharerInternals::replan(rig.sharer, std::make_shared<ForwardingTransport>(transport), bits, stream);
        EXPECT_TRUE(first_lives.expired());
        EXPECT_EQ(rig.sharer.residual("embedding").data, place);
        EXPECT_TRUE(same_bits(rig.residuals(), residuals));
        const double bytes = bytes_of_a_step();
        if (options.nd4j || options.exchange == Exchange::dense) continue;
        EXPECT_NEAR(bytes, bits * at_one_bit, 0.25 * bits * at_one_bit);
      }
      balance.expect_balance();
    }
  });
}

TEST_P(NewPlans, AreRefusedWhereARankCouldNotSendItsResidual) {
  if (!node_of(0, ranks())) GTEST_SKIP() << "it takes two levels";
  on_ranks([](Peer transport, Stream stream) {
    // The budget decides how a node divides a tensor of this length. With shaping any rank can send it.
    SharerRig rig(transport, stream, {{"weight", 8 * 4096}},
                  each_exchange(*transport, {.shaping = false}).front());
    const Floats values = Gradients(Pattern::gaussian, *transport).next(rig.size());
    static_cast<void>(rig.result_of(values));
    EXPECT_THAT([&] { SharerInternals::replan(rig.sharer, transport, 0.125, stream); },
                fails_with(ErrorCode::invalid_argument, "could not send its residual"));
    SharerInternals::replan(rig.sharer, transport, 2, stream);
    EXPECT_EQ(count_nan(rig.result_of(values)), 0);
  });
}

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(NewPlans);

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
      std::vector<std::shared_ptr<Transport>> smaller = in_process_transports(2, where);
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

        const std::shared_ptr<Transport> group = std::move(smaller[transport->rank()]);
        SharerInternals::replan(rig.sharer, group, 1, stream);
        Balance balance(*group, rig);
        balance.offer(rig.residuals());
        Floats values = source.next(rig.size());
        balance.average(values);
        balance.expect_balance();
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
