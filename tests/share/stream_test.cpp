#include <cuda_runtime_api.h>

#include "comm/stall.hpp"
#include "share/sharer_rig.hpp"

namespace gradwire::test {
namespace {

constexpr int elements = 50'000;

class SharerStreams : public RanksTest {
 protected:
  void SetUp() override {
    RanksTest::SetUp();
    if (!device().is_cuda()) GTEST_SKIP() << "the CPU has no streams";
  }
};

TEST_P(SharerStreams, AStepFollowsItsProducerAndOnNcclDoesNotWait) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : all_ways_to_share) {
      SharerRig patient(transport, stream, {{"weight", elements}}, options);
      SharerRig hasty(transport, stream, {{"weight", elements}}, options);
      Floats values = GradientSource(Pattern::gaussian, elements, transport->rank()).next(elements);
      const Buffer produced = upload(values, device());
      patient.average(values);

      const bool only_queues = transport->name() == "nccl" && !options.nd4j;
      Stall stall(device(), Seconds(only_queues ? 20 : 0.02), stream);
      copy(produced.view(), hasty.buffer.view(), stream);
      hasty.sharer.average(hasty.views, stream);
      EXPECT_TRUE(!only_queues || !stall.has_expired()) << "average waited for the GPU";
      if (only_queues) stall.release();
      hasty.sharer.synchronize(stream);
      EXPECT_TRUE(download(hasty.buffer.view(), stream) == values);
    }
  });
}

TEST_P(SharerStreams, AGraphReplaysWholeSteps) {
  if (GetParam().transport != "nccl") GTEST_SKIP() << "only NCCL can be captured";
  on_ranks([](Peer transport, Stream stream) {
    SharerRig eager(transport, stream, {{"weight", elements}}, {});
    SharerRig replayed(transport, stream, {{"weight", elements}}, {});
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), cudaSuccess);
    replayed.sharer.average(replayed.views, stream);
    ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess);

    GradientSource source(Pattern::heavy_tailed, elements, transport->rank());
    for (int step = 0; step < 4; ++step) {
      Floats values = source.next(elements, std::pow(3.0F, static_cast<float>(step)));
      copy(view_of(values), replayed.buffer.view(), stream);
      EXPECT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
      replayed.sharer.synchronize(stream);
      eager.average(values);
      EXPECT_TRUE(download(replayed.buffer.view(), stream) == values) << "step " << step;
    }
    EXPECT_EQ(replayed.sharer.stats(stream).bytes_sent, eager.sharer.stats(stream).bytes_sent);
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
  });
}

TEST_P(SharerStreams, Nd4jRefusesAGraphAndStaysUsable) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig rig(transport, stream, {{"weight", elements}},
                  {.nd4j = Nd4jOptions{.threshold = 1, .sum = true}});
    Floats values(elements);
    rig.average(values);
    cudaGraph_t graph = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), cudaSuccess);
    EXPECT_THAT([&] { rig.sharer.average(rig.views, stream); },
                fails_with(ErrorCode::invalid_argument, "graph"));
    ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    cudaGraphDestroy(graph);
    values.assign(elements, 2);
    rig.average(values);
    EXPECT_THAT(values, testing::Each(testing::Ge(ranks())));
  });
}

GRADWIRE_ON_ALL_TRANSPORTS(SharerStreams);

}  // namespace
}  // namespace gradwire::test
