#include "core/floats.hpp"
#include "share/counting_transport.hpp"
#include "share/sharer_rig.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

using Sharers = RanksTest;

std::vector<TensorSpec> model() { return {{"weight", 40'000}, {"bias", 10}}; }

TEST_P(Sharers, StatisticsAgreeWithWhatHappened) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : all_ways_to_share) {
      const auto counter = std::make_shared<CountingTransport>(transport);
      SharerRig rig(counter, stream, model(), options);
      counter->sent = 0;
      GradientSource source(Pattern::gaussian, 40'010, transport->rank());
      double nonzero = 0;
      for (int step = 0; step < 5; ++step) {
        Floats values = source.next(40'010);
        rig.average(values);
        nonzero += static_cast<double>(values.size() - std::ranges::count(values, 0.0F)) / (5 * 40'010);
      }
      const SharerStats stats = rig.sharer.stats(stream);
      EXPECT_EQ(stats.steps, 5);
      EXPECT_NEAR(stats.bytes_sent, counter->sent, 1);
      EXPECT_NEAR(stats.dense_bytes, 5 * 8 * 40'010.0 * (ranks() - 1) / ranks(), 1);
      const auto owed = [&](const char* name) { return norm(download(rig.sharer.residual(name), stream)); };
      EXPECT_NEAR(stats.codec.residual_norm, std::hypot(owed("weight"), owed("bias")), 1e-6);
      EXPECT_NEAR(1 - std::pow(1 - stats.codec.density, ranks()), nonzero, ranks() == 1 ? 1e-9 : 0.03);
      EXPECT_GT(stats.encode_seconds, 0);
      EXPECT_GT(stats.decode_seconds, 0);
    }
  });
}

TEST_P(Sharers, AWarmStepAllocatesNothing) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : all_ways_to_share) {
      SharerRig rig(transport, stream, model(), options);
      Floats values(40'010);
      rig.average(values);
      GradientSource source(Pattern::constant, values.size(), 0);
      // Threads share the count of buffers, so all must be inside the step between the two readings.
      static_cast<void>(comm::gather_records(*transport, 0));
      const std::int64_t buffers = buffer_allocations();
      const std::int64_t heap = heap_allocations();
      // With ND4J's codec: a list, bitmaps, and a clip.
      values[0] = 100;
      for (int step = 0; step < 5; ++step) {
        rig.average(values);
        source.fill(values, 10);
      }
      EXPECT_EQ(heap_allocations(), heap);
      EXPECT_EQ(buffer_allocations(), buffers);
      static_cast<void>(comm::gather_records(*transport, 0));
    }
  });
}

TEST_P(Sharers, LargeFloat16ValuesDoNotOverflow) {
  on_ranks([](Peer transport, Stream stream) {
    for (const Exchange exchange : all_exchanges) {
      Sharer sharer(transport, {{"weight", 2000, DType::float16}}, {.bits = 8, .exchange = exchange});
      const Buffer buffer = upload(std::vector(2000, narrow<Float16>(60'000)), device());
      sharer.average(std::array{buffer.view()}, stream);
      sharer.synchronize(stream);
      for (const Float16 value : download<Float16>(buffer.view(), stream))
        ASSERT_NEAR(widen(value), 60'000, 6000);
    }
  });
}

TEST_P(Sharers, TwoDoNotDisturbEachOther) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig alone(transport, stream, model(), {});
    SharerRig disturbed(transport, stream, model(), {});
    SharerRig other(transport, stream, model(), {.bits = 0.5});
    GradientSource source(Pattern::heavy_tailed, 40'010, transport->rank());
    for (int step = 0; step < 3; ++step) {
      Floats first = source.next(40'010);
      Floats second = first;
      Floats third = source.next(40'010, 50);
      alone.average(first);
      other.average(third);
      disturbed.average(second);
      EXPECT_TRUE(first == second);
    }
  });
}

class Disagreements : public RanksTest {
 protected:
  void SetUp() override {
    RanksTest::SetUp();
    if (ranks() == 1) GTEST_SKIP() << "one rank cannot disagree";
  }
  static std::string others() { return ranks() == 2 ? "rank 0" : "ranks 0-" + std::to_string(ranks() - 2); }
  static std::string last() { return "rank " + std::to_string(ranks() - 1); }
};

TEST_P(Disagreements, AreNamedOnEveryRank) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    const bool odd = transport->rank() == ranks() - 1;
    const auto expect = [&](const std::vector<TensorSpec>& tensors, const SharerOptions& options,
                            const std::string& usual, const std::string& other) {
      EXPECT_THAT(
          [&] { return Sharer(transport, odd ? tensors : model(), odd ? options : SharerOptions{}); },
          fails_with(ErrorCode::mismatch, usual + " on " + others() + "; " + other + " on " + last()));
    };
    expect(model(), {.bits = 1.0000001}, "bits: 1", "1.0000001");
    expect(model(), {.exchange = Exchange::dense}, "exchange: gather", "dense");
    expect(model(), {.guard = false}, "guard: on", "off");
    expect(model(), {.rounding = Rounding::toward_zero}, "rounding: nearest", "toward_zero");
    expect(model(), {.decay = 0.99}, "decay: 1", "0.99");
    expect(model(), {.step = 0.5}, "step size: automatic", "0.5");
    expect(model(), {.nd4j = Nd4jOptions{}}, "codec: native", "nd4j");
    expect({}, {}, "number of tensors: 2", "0");
    const std::string bias = "tensor 1: 10 float32 elements named \"bias\"";
    expect({{"weight", 40'000}, {"bias", 11}}, {}, bias, "11 float32 elements named \"bias\"");
    expect({{"weight", 40'000}, {"gain", 10}}, {}, bias, "10 float32 elements named \"gain\"");
    expect({{"weight", 40'000}, {"bias", 10, DType::bfloat16}}, {}, bias,
           "10 bfloat16 elements named \"bias\"");
    EXPECT_THAT([&] { return Sharer(transport, {{std::string(300, 'x') + (odd ? "a" : "b"), 1}}); },
                fails_with(ErrorCode::mismatch, "tensor 0"));
    EXPECT_THAT([&] { return Sharer(transport, model(), {.bits = odd ? 99.0 : 1.0}); },
                fails_with(ErrorCode::invalid_argument, last() + ": bits must be from 0.02 to 8, not 99"));
  });
}

TEST_P(Disagreements, OnNd4jSettingsAreNamedOnEveryRank) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    const auto expect = [&](const Nd4jOptions& odd, const std::string& usual) {
      const SharerOptions options{.nd4j = transport->rank() == ranks() - 1 ? odd : Nd4jOptions{}};
      EXPECT_THAT([&] { return Sharer(transport, model(), options); },
                  fails_with(ErrorCode::mismatch, usual + " on " + others()));
    };
    expect({.policy = ThresholdPolicy::fixed}, "policy: adaptive");
    expect({.min_sparsity = 0.005}, "min_sparsity: 1e-04");
    expect({.max_sparsity = 0.005}, "max_sparsity: 0.01");
    expect({.target_sparsity = 0.005}, "target_sparsity: 0.001");
    expect({.factor = 0.5}, "factor: 0.9659363289248456");
    expect({.clip_multiple = 2}, "clip_multiple: 5");
    expect({.clip_period = 0}, "clip_period: 5");
    expect({.sum = true}, "result: mean");
  });
}

TEST_P(Disagreements, OnTheStepGiveNaNAndAnError) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig ahead(transport, stream, model(), {});
    SharerRig behind(transport, stream, model(), {});
    Floats values(40'010);
    ahead.average(values);
    SharerRig& mixed_up = transport->rank() == ranks() - 1 ? behind : ahead;
    EXPECT_THAT(
        [&] { mixed_up.average(values); },
        fails_with(ErrorCode::mismatch, last() + " is from step 0, but that of rank 0 is from step 1"));
    EXPECT_THAT(download(mixed_up.buffer.view(), stream), testing::Each(testing::IsNan()));
  });
}

GRADWIRE_ON_ALL_TRANSPORTS(Sharers);
GRADWIRE_ON_ALL_TRANSPORTS(Disagreements);

}  // namespace
}  // namespace gradwire::test
