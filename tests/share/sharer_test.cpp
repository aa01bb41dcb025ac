#include "share/sharer_rig.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

using Sharers = RanksTest;

std::vector<TensorSpec> small_model() { return {{"weight", 40'000}, {"bias", 10}}; }

TEST_P(Sharers, StatisticsAgreeWithWhatHappened) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange_and_codec(*transport)) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, small_model(), options);
      GradientSource source(Pattern::gaussian, 40'010, transport->rank());
      double nonzero = 0;
      for (int step = 0; step < 4; ++step) {
        if (step == 2 && !options.nd4j) rig.group({{1}, {0}});
        const Floats values = rig.result_of(source.next(40'010));
        nonzero += static_cast<double>(values.size() - std::ranges::count(values, 0.0F)) / (4 * 40'010);
      }
      const SharerStats stats = rig.sharer.stats(stream);
      EXPECT_EQ(stats.steps, 4);
      EXPECT_NEAR(stats.dense_bytes, 4 * 8 * 40'010.0 * (ranks() - 1) / ranks(), 4);
      EXPECT_NEAR(stats.codec.residual_norm, norm(rig.residuals()), 1e-6);
      if (options.nd4j || options.exchange == Exchange::gather || options.exchange == Exchange::dense) {
        EXPECT_NEAR(1 - std::pow(1 - stats.codec.density, ranks()), nonzero, ranks() == 1 ? 1e-3 : 0.03);
      }
      EXPECT_GT(stats.encode_seconds, 0);
      EXPECT_GT(stats.decode_seconds, 0);
    }
  });
}

TEST_P(Sharers, AWarmStepAllocatesNothing) {
  on_ranks([](Peer transport, Stream stream) {
    for (SharerOptions options : each_exchange_and_codec(*transport)) {
      for (const bool in_buckets : {false, true}) {
        if (in_buckets && options.nd4j) continue;
        options.rollback = in_buckets;
        SharerRig rig(transport, stream, model(ranks()), options);
        if (in_buckets) rig.group(three_buckets());
        Floats values(rig.size());
        for (int step = 0; step < (options.nd4j ? 1 : 2); ++step)
          rig.average(values);  // The second has a review.
        GradientSource source(Pattern::constant, values.size(), 0);
        // Threads share the counts, so all must be inside the steps between the two readings.
        barrier(*transport);
        const std::int64_t buffers = buffer_allocations();
        const std::int64_t heap = heap_allocations_in_process();
        // With ND4J's codec: a list, bitmaps, and a clip.
        values[0] = 100;
        for (int step = 0; step < (options.nd4j ? 5 : 2); ++step) {
          rig.average(values);
          source.fill(values, 10);
        }
        const std::array made{heap_allocations_in_process() - heap, buffer_allocations() - buffers};
        barrier(*transport);
        EXPECT_THAT(made, testing::Each(0)) << way_of(options) << (in_buckets ? " in buckets" : "");
      }
    }
  });
}

TEST_P(Sharers, ResultsDependNeitherOnTheOrderOfTensorsNorOnThreads) {
  on_ranks([](Peer transport, Stream stream) {
    std::vector<TensorSpec> tensors = model(ranks());
    tensors.push_back({"twin of weight", tensors[2].elements});
    for (SharerOptions options : each_exchange(*transport)) {
      // The order of a float32 all-reduce's additions is the transport's choice.
      if (options.exchange == Exchange::dense || options.exchange == Exchange::two_level) continue;
      SharerRig forward(transport, stream, tensors, options);
      options.threads = 1 + ((transport->rank() + 1) % 2);
      SharerRig backward(transport, stream, {tensors.rbegin(), tensors.rend()}, options);
      const auto reversed = [&](const Floats& values) {
        Floats all;
        for (std::size_t tensor = tensors.size(); tensor-- > 0;) {
          std::ranges::copy(forward.part(values, tensor), std::back_inserter(all));
        }
        return all;
      };
      Gradients source(Pattern::gaussian, *transport);
      for (int step = 0; step < 2; ++step) {
        const Floats values = source.next(forward.size());
        const Floats expected = reversed(forward.result_of(values));
        EXPECT_TRUE(same_bits(backward.result_of(reversed(values)), expected)) << way_of(options);
      }
    }
  });
}

TEST_P(Sharers, ShardsCoverEachTensorOnceAndTheRestIsLeftAlone) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport)) {
      SharerRig rig(transport, stream, model(ranks()), options);
      const bool scattered = options.exchange == Exchange::reduce_scatter;
      const Floats values = Gradients(Pattern::gaussian, *transport).next(rig.size());
      Floats result = rig.result_of(values);
      for (std::size_t tensor = 0; tensor < rig.tensors.size(); ++tensor) {
        std::vector<int> owners(rig.tensors[tensor].elements);
        for (int rank = 0; rank < ranks(); ++rank) {
          const Shard shard = rig.sharer.shard(rig.tensors[tensor].name, rank);
          EXPECT_TRUE(tensor != 0 || shard.elements > shard_elements - 4096) << shard.elements;
          for (std::int64_t index = 0; index < shard.elements; ++index) ++owners.at(shard.first + index);
        }
        EXPECT_EQ(std::ranges::count(owners, scattered ? 1 : ranks()), owners.size()) << way_of(options);
        std::ranges::copy(rig.own_part(values, tensor), rig.own_part(result, tensor).begin());
      }
      EXPECT_TRUE(same_bits(result, values));
      for (const int rank : {-1, ranks()}) {
        EXPECT_THAT([&] { return rig.sharer.shard("bias", rank); },
                    fails_with(ErrorCode::invalid_argument, "rank"));
      }
      EXPECT_THAT([&] { return rig.sharer.shard("bais", 0); },
                  fails_with(ErrorCode::invalid_argument, "bais"));
    }
  });
}

TEST_P(Sharers, TwoDoNotDisturbEachOther) {
  on_ranks([](Peer transport, Stream stream) {
    SharerOptions options = each_exchange(*transport).front();
    SharerRig alone(transport, stream, small_model(), options);
    SharerRig disturbed(transport, stream, small_model(), options);
    options.bits = 0.5;
    SharerRig other(transport, stream, small_model(), options);
    GradientSource source(Pattern::heavy_tailed, 40'010, transport->rank());
    for (int step = 0; step < 3; ++step) {
      const Floats values = source.next(40'010);
      const Floats expected = alone.result_of(values);
      EXPECT_FALSE(same_bits(other.result_of(values), expected));
      EXPECT_TRUE(same_bits(disturbed.result_of(values), expected));
    }
  });
}

TEST_P(Sharers, ABadLossScaleIsRefusedOnEveryRank) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    const Buffer floats = Buffer::zeros(device(), DType::float32, 2);
    const Buffer integer = Buffer::zeros(device(), DType::int32, 1);
    for (const View bad : {floats.view(), integer.view(), View{nullptr, 1, DType::float32, device()}}) {
      const View scale = transport->rank() == ranks() - 1 ? bad : floats.view().slice(0, 1);
      EXPECT_THAT([&] { return Sharer(transport, small_model(), {.loss_scale = scale}); },
                  fails_with(ErrorCode::invalid_argument, "scale"));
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
          [&] { return Sharer(transport, odd ? tensors : small_model(), odd ? options : SharerOptions{}); },
          fails_with(ErrorCode::mismatch, usual + " on " + others() + "; " + other + " on " + last()));
    };
    expect(small_model(), {.bits = 1.0000001}, "bits: 1", "1.0000001");
    expect(small_model(), {.exchange = Exchange::dense}, "exchange: auto", "dense");
    expect(small_model(), {.rollback = false}, "rollback: on", "off");
    expect(small_model(), {.guard = true}, "guard: off", "on");
    expect(small_model(), {.rounding = Rounding::toward_zero}, "rounding: nearest", "toward-zero");
    expect(small_model(), {.decay = 0.99}, "decay: 1", "0.99");
    expect(small_model(), {.step_size = 0.5}, "step size: automatic", "0.5");
    expect(small_model(), {.shaping = false}, "shaping: on", "off");
    expect(small_model(), {.nd4j = Nd4jOptions{}}, "codec: native", "nd4j");
    const Buffer scale = Buffer::zeros(device(), DType::float32, 1);
    EXPECT_THAT(
        [&] {
          return Sharer(
              transport, small_model(),
              {.loss_scale = odd ? std::optional<ConstView>(scale.view()) : std::nullopt, .rollback = true});
        },
        fails_with(ErrorCode::mismatch, "scale"));
    expect({}, {}, "number of tensors: 2", "0");
    const std::string bias = "tensor 1: 10 float32 elements named \"bias\"";
    expect({{"weight", 40'000}, {"bias", 11}}, {}, bias, "11 float32 elements named \"bias\"");
    expect({{"weight", 40'000}, {"gain", 10}}, {}, bias, "10 float32 elements named \"gain\"");
    expect({{"weight", 40'000}, {"bias", 10, DType::bfloat16}}, {}, bias,
           "10 bfloat16 elements named \"bias\"");
    std::string long_name(300, 'x');
    long_name.back() = odd ? 'a' : 'b';
    EXPECT_THAT([&] { return Sharer(transport, {{long_name, 1}}); },
                fails_with(ErrorCode::mismatch, "tensor 0"));
    EXPECT_THAT([&] { return Sharer(transport, small_model(), {.bits = odd ? 99.0 : 1.0}); },
                fails_with(ErrorCode::invalid_argument, last() + ": bits must be from 0.02 to 8, not 99"));
  });
}

TEST_P(Disagreements, OnNd4jSettingsAreNamedOnEveryRank) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    const auto expect = [&](const Nd4jOptions& odd, const std::string& usual) {
      const SharerOptions options{.nd4j = transport->rank() == ranks() - 1 ? odd : Nd4jOptions{}};
      EXPECT_THAT([&] { return Sharer(transport, small_model(), options); },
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
    for (const Exchange exchange : {Exchange::gather, Exchange::sharded}) {
      SharerRig ahead(transport, stream, small_model(), {.exchange = exchange});
      SharerRig behind(transport, stream, small_model(), {.exchange = exchange});
      Floats values(40'010);
      ahead.average(values);
      SharerRig& mixed_up = transport->rank() == ranks() - 1 ? behind : ahead;
      EXPECT_THAT(
          [&] { mixed_up.average(values); },
          fails_with(ErrorCode::mismatch, last() + " is from step 0, but that of rank 0 is from step 1"));
      EXPECT_EQ(count_nan(download(mixed_up.buffer.view(), stream)), values.size());
    }
  });
}

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(Sharers);
GRADWIRE_ON_ALL_TRANSPORTS(Disagreements);

}  // namespace
}  // namespace gradwire::test
