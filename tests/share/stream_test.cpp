#include <cuda_runtime_api.h>

#include "share/sharer_rig.hpp"
#include "support/graph.hpp"
#include "support/stall.hpp"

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
    for (const SharerOptions& options : each_exchange_and_codec(*transport)) {
      SCOPED_TRACE(way_of(options));
      SharerRig patient(transport, stream, model(ranks()), options);
      SharerRig hasty(transport, stream, model(ranks()), options);
      Gradients source(Pattern::gaussian, *transport);
      // Loading a kernel or connecting to a peer may wait for the GPU.
      const Floats first = source.next(hasty.size());
      for (int step = 0; step < 2; ++step) {  // The second begins with a review.
        EXPECT_TRUE(same_bits(patient.result_of(first), hasty.result_of(first)));
      }
      Floats values = source.next(hasty.size());
      const Buffer produced = upload(values, device());
      patient.average(values);

      const bool only_queues = transport->progress() == Progress::queued && !options.nd4j;
      Stall stall(device(), Seconds(only_queues ? 10 : 0.02), stream);
      copy(produced.view(), hasty.buffer.view(), stream);
      hasty.step();
      EXPECT_TRUE(!only_queues || !stall.has_expired()) << "average waited for the GPU";
      if (only_queues) stall.release();
      hasty.sharer.synchronize(stream);
      EXPECT_TRUE(same_bits(download(hasty.buffer.view(), stream), values));
    }
  });
}

TEST_P(SharerStreams, BucketsFollowTheirProducersAndPrecedeTheirConsumer) {
  on_ranks([](Peer transport, Stream stream) {
    const Floats scales{4, 1024};
    const Buffer schedule = upload(scales, device());
    const Buffer scale = upload(scales, device()).slice(0, 1);
    const OwnedStream consumer(device());
    for (const SharerOptions& options : each_exchange(*transport, {.loss_scale = scale.view()})) {
      SCOPED_TRACE(way_of(options));
      SharerRig patient(transport, stream, model(ranks()), options);
      SharerRig hasty(transport, stream, model(ranks()), options);
      const Grouping grouping = three_buckets();
      patient.group(grouping);
      hasty.group(grouping);
      Gradients source(Pattern::gaussian, *transport);
      const Floats first = source.next(hasty.size());
      for (int step = 0; step < 2; ++step) {  // The second begins with a review.
        EXPECT_TRUE(same_bits(patient.result_of(first), hasty.result_of(first)));
      }
      Floats values = source.next(hasty.size(), scales[1]);
      const Buffer produced = upload(values, device());
      const Buffer consumed = Buffer::zeros(device(), DType::float32, hasty.size());
      copy(schedule.view().slice(1, 1), scale.view(), stream);
      patient.average(values);
      copy(schedule.view().slice(0, 1), scale.view(), stream);
      const auto produce_and_start = [&](std::size_t bucket) {
        for (const std::size_t tensor : grouping[bucket]) {
          copy(produced.view().slice(hasty.start_of(tensor), hasty.views[tensor].size), hasty.views[tensor],
               stream);
        }
        hasty.start(bucket);
      };

      // The scale and the first bucket come late, and the other buckets later still.
      const bool only_queues = transport->progress() == Progress::queued;
      const Stall first_stall(device(), Seconds(0.02), stream);
      copy(schedule.view().slice(1, 1), scale.view(), stream);
      produce_and_start(0);
      Stall second_stall(device(), Seconds(only_queues ? 10 : 0.02), stream);
      produce_and_start(1);
      produce_and_start(2);
      // The consumer has a stream of its own, which only wait ties to the others.
      hasty.sharer.wait(consumer.get());
      copy(hasty.buffer.view(), consumed.view(), consumer.get());
      zero(hasty.buffer.view(), consumer.get());
      EXPECT_TRUE(!only_queues || !second_stall.has_expired()) << "start or wait waited for the GPU";
      if (only_queues) second_stall.release();
      hasty.sharer.synchronize(consumer.get());
      EXPECT_TRUE(same_bits(download(consumed.view(), consumer.get()), values));
      EXPECT_TRUE(same_bits(hasty.residuals(), patient.residuals()));
      copy(schedule.view().slice(0, 1), scale.view(), stream);
    }
  });
}

TEST_P(SharerStreams, AGraphReplaysWholeSteps) {
  if (GetParam().transport != "nccl") GTEST_SKIP() << "only NCCL can be captured";
  on_ranks([](Peer transport, Stream stream) {
    const Buffer scale = upload(Floats{1}, device());
    const Buffer clip = upload(Floats{1}, device());
    for (SharerOptions options : each_exchange(*transport)) {
      for (const bool in_buckets : {false, true}) {
        SCOPED_TRACE(testing::Message() << way_of(options) << (in_buckets ? " in buckets" : ""));
        if (in_buckets) options.loss_scale = scale.view();
        options.pack_residuals = in_buckets;
        options.rebalance = false;  // Only the eager steps would have reviews.
        SharerRig eager(transport, stream, model(ranks()), options);
        SharerRig replayed(transport, stream, model(ranks()), options);
        for (SharerRig* rig : {&eager, &replayed})
          rig->group(in_buckets ? Grouping{{2, 3}, {0, 1, 4}} : Grouping{});
        const Graph graph(stream, cudaStreamCaptureModeThreadLocal, [&] {
          replayed.step();
          replayed.sharer.applied(clip.view(), stream);
        });

        Gradients source(Pattern::heavy_tailed, *transport);
        for (int step = 0; step < 4; ++step) {
          const float factor = std::pow(3.0F, static_cast<float>(step));
          copy(view_of(&factor, 1, Device::cpu()), scale.view(), stream);
          const float clipped = 1 / factor;
          copy(view_of(&clipped, 1, Device::cpu()), clip.view(), stream);
          Floats values = source.next(eager.size(), factor);
          if (step == 1 && transport->rank() == 1) values[0] = NAN;
          Floats result;
          replayed.put(values);
          graph.replay();
          replayed.get(result);
          EXPECT_TRUE(same_bits(result, eager.result_of(values))) << "step " << step;
          eager.sharer.applied(clipped, stream);
        }
        const SharerStats stats = replayed.sharer.stats(stream);
        EXPECT_EQ(stats.steps, 4);
        EXPECT_EQ(stats.bytes_sent, eager.sharer.stats(stream).bytes_sent);
      }
    }
  });
}

TEST_P(SharerStreams, AGraphKeepsItsBudgetThroughLaterSteps) {
  if (GetParam().transport != "nccl") GTEST_SKIP() << "only NCCL can be captured";
  on_ranks([](Peer transport, Stream stream) {
    SharerOptions options = each_exchange(*transport, {.rebalance = false}).front();
    SharerRig eager(transport, stream, model(ranks()), options);
    options.bits = auto_bits;
    options.slack = 1e9;
    SharerRig replayed(transport, stream, model(ranks()), options);
    const std::vector<std::string> exempt{"weight"};
    for (SharerRig* rig : {&eager, &replayed}) rig->sharer.set_bits(dense_bits, exempt, stream);
    const Graph graph(stream, cudaStreamCaptureModeThreadLocal, [&] { replayed.step(); });
    EXPECT_THAT(replayed.sharer.budget().reason, testing::HasSubstr("graph"));
    Gradients source(Pattern::gaussian, *transport);
    for (int step = 0; step < 12; ++step) {
      const Floats values = source.next(eager.size());
      Floats result;
      replayed.put(values);
      step % 11 == 0 ? graph.replay() : replayed.step();
      replayed.get(result);
      EXPECT_TRUE(same_bits(result, eager.result_of(values))) << "step " << step;
    }
  });
}

TEST_P(SharerStreams, TimedAndDenseStepsOnNcclDoNotWait) {
  if (GetParam().transport != "nccl") GTEST_SKIP() << "the other transports wait";
  on_ranks([](Peer transport, Stream stream) {
    for (const double bits : {auto_bits, dense_bits}) {
      SharerRig rig(transport, stream, model(ranks()), each_exchange(*transport, {.bits = bits}).front());
      for (int step = 0; step < 2; ++step) static_cast<void>(rig.result_of(Floats(rig.size(), 1)));
      Stall stall(device(), Seconds(10), stream);
      for (int step = 0; step < 5; ++step) rig.step();
      EXPECT_FALSE(stall.has_expired());
      stall.release();
      rig.sharer.synchronize(stream);
    }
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

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(SharerStreams);

}  // namespace
}  // namespace gradwire::test
