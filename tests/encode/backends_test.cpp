// The threaded AVX2 path and the CUDA kernels against the plain reference, bit for bit.

#include <unistd.h>

#include "encode/codec_rig.hpp"

namespace gradwire::test {
namespace {

class Backends : public DeviceTest {
 protected:
  /// `gradient(step)` gives all tensors end to end.
  template <class Gradient>
  void compare(const std::vector<TensorSpec>& tensors, double bits, int skew, int steps, Gradient gradient) {
    CodecRig plain(Device::cpu(), nullptr, tensors,
                   {.bits = bits, .guard = true, .track_dropped = true, .threads = 1, .simd = Simd::none});
    CodecRig fast(device(), stream(), tensors,
                  {.bits = bits, .guard = true, .track_dropped = true, .threads = 3}, skew);
    for (int step = 0; step < steps; ++step) {
      SCOPED_TRACE(std::to_string(bits) + " bits, step " + std::to_string(step));
      const Floats values = gradient(step);
      const Bytes message = plain.encode(values);
      ASSERT_TRUE(fast.encode(values) == message);
      ASSERT_TRUE(same_bits(fast.residual(), plain.residual()));
      ASSERT_TRUE(same_bits(fast.decode(message, 0.3F), plain.decode(message, 0.3F)));
    }
    EXPECT_TRUE(same_bits(fast.dropped(), plain.dropped()));
    stats_ = fast.stats();
    expect_same_stats(plain.stats());
  }

  void expect_same_stats(const CodecStats& expected) const {
    EXPECT_EQ(stats_.steps, expected.steps);
    EXPECT_EQ(stats_.skipped_steps, expected.skipped_steps);
    EXPECT_EQ(stats_.deferred_tiles, expected.deferred_tiles);
    EXPECT_EQ(stats_.guard_clips, expected.guard_clips);
    EXPECT_EQ(stats_.density, expected.density);
    EXPECT_EQ(stats_.slot_fill, expected.slot_fill);
    EXPECT_NEAR(stats_.dropped_norm, expected.dropped_norm, 1e-9 * expected.dropped_norm);
    EXPECT_NEAR(stats_.residual_norm, expected.residual_norm, 1e-9 * expected.residual_norm);
  }

  CodecStats stats_;
};

TEST(Threads, AForkedChildWritesTheSameMessage) {
  constexpr int elements = 100 * 4096;
  const Floats gradient = GradientSource(Pattern::gaussian, elements, 1).next(elements);
  const auto encode = [&] {
    return CodecRig(Device::cpu(), nullptr, elements, {.threads = 3}).encode(gradient);
  };
  const Bytes message = encode();
  const auto child = [&] {
    alarm(60);
    _exit(encode() == message ? 0 : 1);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
}

TEST_P(Backends, AgreeOnEveryPatternAndBudget) {
  constexpr int elements = (100 * 4096) + 1234;
  for (const Pattern pattern : all_patterns) {
    SCOPED_TRACE(name_of(pattern));
    GradientSource source(pattern, elements, 2);
    for (const double bits : {0.02, 0.125, 1.0, 2.5, 8.0}) {
      compare({{"weight", elements}}, bits, 0, 3, [&](int) { return source.next(elements); });
    }
  }
}

TEST_P(Backends, AgreeOnEveryLengthTypeAndAlignment) {
  std::vector<TensorSpec> tensors;
  std::size_t total = 0;
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    for (const int length : {0, 1, 15, 16, 17, 31, 33, 1023, 1024, 1025, 4095, 4096, 4097, 20'001}) {
      tensors.push_back({std::to_string(tensors.size()), length, dtype});
      total += length;
    }
  }
  GradientSource source(Pattern::heavy_tailed, total, 3);
  for (int skew = 0; skew < 4; ++skew)
    compare(tensors, 1.0, skew, 2, [&](int) { return source.next(total); });
}

TEST_P(Backends, AgreeOnMoreTensorsThanOneLaunchTakes) {
  std::vector<TensorSpec> tensors;
  std::size_t total = 0;
  for (int index = 0; index < 600; ++index) {
    tensors.push_back({std::to_string(index), index % 50 == 7 ? 5000 : index % 9});
    total += tensors.back().elements;
  }
  GradientSource source(Pattern::gaussian, total, 4);
  compare(tensors, 1.0, 0, 2, [&](int) { return source.next(total); });
}

TEST_P(Backends, AgreeOnATensorOfSeveralSegments) {
  constexpr int elements = (1 << 24) + 4099;
  GradientSource source(Pattern::uneven_rows, 1 << 20, 5);
  Floats gradient(elements);
  for (std::size_t start = 0; start < gradient.size(); start += 1 << 20) {
    source.fill(std::span(gradient).subspan(start, std::min<std::size_t>(1 << 20, elements - start)));
  }
  compare({{"weight", elements}}, 1.0, 0, 2, [&](int) { return gradient; });
}

TEST_P(Backends, AgreeThroughSpikesAndValuesThatAreNotFinite) {
  constexpr int elements = 50'000;
  GradientSource source(Pattern::gaussian, elements + 100, 6);
  for (const float scale : {1e-42F, 1e-30F, 1.0F, 1e33F}) {
    compare({{"weight", elements}, {"bias", 100}}, 1.0, 0, 14, [&](int step) {
      Floats gradient = source.next(elements + 100, step == 1 ? 1e4F * scale : scale);
      if (step == 10) gradient[5000] = INFINITY;
      if (step == 11) gradient[elements - 1] = NAN;
      if (step == 12) gradient[elements + 3] = -3e38F;
      return gradient;
    });
    EXPECT_EQ(stats_.skipped_steps, 3);
    EXPECT_EQ(stats_.guard_clips, scale > 1e-40F ? 1 : 0);
  }
}

// Most of the tensor is quiet, so the step suits that, and the one busy tile is larger than the slot.
TEST_P(Backends, AgreeWhenTheFirstTileMustBeClamped) {
  constexpr int elements = 30 * 4096;
  GradientSource source(Pattern::gaussian, elements, 7);
  for (const double bits : {0.07, 0.1, 0.2, 0.4}) {
    compare({{"weight", elements}}, bits, 0, 6, [&](int step) {
      Floats gradient(elements);
      std::fill_n(gradient.begin(), 4096, step % 2 == 0 ? 1.0F : 1.03F);
      source.fill(std::span(gradient).subspan(std::size_t{4096} * step, 40), 30);
      return gradient;
    });
  }
}

TEST_P(Backends, SumManyMessagesInRankOrder) {
  constexpr int elements = (5 * 4096) + 9;
  const std::vector<TensorSpec> tensors{{"bias", 9}, {"weight", elements - 9}};
  for (const double bits : {0.5, 8.0}) {
    CodecRig fast(device(), stream(), tensors, {.bits = bits});
    CodecRig plain(Device::cpu(), nullptr, tensors, {.bits = bits, .simd = Simd::none});
    Bytes messages;
    std::vector<double> exact(elements);
    for (int rank = 0; rank < 70; ++rank) {
      CodecRig sender(Device::cpu(), nullptr, tensors, {.bits = bits});
      GradientSource source(all_patterns[rank % all_patterns.size()], elements, rank);
      const Bytes message = sender.encode(source.next(elements, std::exp(static_cast<float>(rank % 7))));
      messages.insert(messages.end(), message.begin(), message.end());
      std::ranges::transform(exact, plain.decode(message), exact.begin(), std::plus{});
      if (rank > 8 && rank != 15 && rank != 16 && rank != 69) continue;
      const Floats sum = fast.decode(messages);
      ASSERT_TRUE(same_bits(sum, plain.decode(messages))) << rank + 1 << " messages";
      EXPECT_LT(distance(sum, exact), 1e-6 * norm(exact));
    }
  }
}

GRADWIRE_ON_ALL_DEVICES(Backends);

}  // namespace
}  // namespace gradwire::test
