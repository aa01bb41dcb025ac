// The threaded AVX2 path and the CUDA kernels against the plain reference, bit for bit.

#include <unistd.h>

#include <random>

#include "encode/codec_rig.hpp"
#include "encode/cpu/tile_kernels.hpp"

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

/// Levels at random places: `ones` of size 1, and `larger` others, of which one needs all of `level_bits`.
Floats random_levels(int ones, int larger, int level_bits, std::mt19937& random) {
  const int top = std::min((1 << level_bits) + 1, native::max_level);
  Floats levels(native::tile_elements);
  for (int entry = 0; entry < ones + larger; ++entry) {
    const int size = entry < larger ? top - (entry == 0 ? 0 : static_cast<int>(random() % (top - 1))) : 1;
    levels[entry] = static_cast<float>(random() % 2 == 0 ? size : -size);
  }
  std::ranges::shuffle(levels, random);
  return levels;
}

TEST(TileKernels, ListsOfEveryLengthAndWidthComeBackAsTheirLevels) {
  const native::TileKernels& fast = native::kernels_for(best_simd());
  const auto work = std::make_unique<native::TileWork>();
  native::RoundingRule rule{};
  rule.step_size = rule.inverse_step_size = 1;
  std::mt19937 random(8);
  for (const int larger : {0, 1, 2, 7, 8, 9, 100, 101, 1023, 1024, 4096}) {
    for (int level_bits = 0; level_bits <= 15; ++level_bits) {
      // The ones move the start of the second list through all bits of a byte.
      for (const int most_ones : {0, 8, 200, 2000}) {
        const int ones =
            static_cast<int>(random() % (std::min(most_ones, native::tile_elements - larger) + 1));
        SCOPED_TRACE(testing::Message() << ones << " ones, " << larger << " of " << level_bits << " bits");
        const Floats levels = random_levels(ones, larger, level_bits, random);
        Floats residual(levels.size());
        const native::TileSource source{levels.data(), DType::float32, residual.data(),
                                        native::tile_elements};
        fast.add(source, *work);
        fast.round(source, source, rule, native::max_level, *work);
        const std::vector words(work->words.begin(), work->words.begin() + work->shape.words());

        Floats expected(levels.size());
        for (int element = 0; element < native::tile_elements; ++element)
          expected[native::transposed(element)] = std::fma(levels[element], 0.3F, 0.7F);
        for (const native::TileKernels* kernels : {&native::plain_kernels(), &fast}) {
          Floats sums(levels.size(), 0.7F);
          ASSERT_TRUE(kernels->accumulate(words.data(), work->shape, 0.3F, sums.data()));
          ASSERT_TRUE(same_bits(sums, expected));
        }
      }
    }
  }
}

/// The bytes of a result that starts `skew` elements into its array, and of those around it.
Bytes stored(Simd simd, const Floats& sums, int elements, DType dtype, int skew, bool large) {
  Bytes bytes((skew + elements + 16) * size_of(dtype), 0x5A);
  native::kernels_for(simd).store(sums.data(), elements, dtype, &bytes[skew * size_of(dtype)], large);
  native::kernels_for(simd).finish_stores();
  return bytes;
}

TEST(TileKernels, StoresAgreeOnTiesLimitsAndAlignments) {
  std::mt19937 random(9);
  Floats ordinary(native::tile_elements);
  for (float& sum : ordinary) {
    // Few bits follow the last that a 16-bit type keeps, so ties are common. The sizes are under 2^15.
    const native::Word exponent = random() % 8 == 0 ? 0 : 100 + (random() % 42);
    const native::Word kept = random() % 2 == 0 ? 0x807F8001U : 0x807FF001U;
    sum = float_of((random() & kept) | (exponent << 23));
  }
  for (const float special : {0.0F, 65519.0F, -65520.0F, 3.39e38F, -3.4e38F, INFINITY, NAN, float_of(~0U)}) {
    Floats sums = ordinary;
    sums[native::transposed(static_cast<int>(random() % 128))] = special;
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
      for (const int elements : {127, 128, 1001, 4096}) {
        for (const int skew : {0, 1, 4, 8}) {
          SCOPED_TRACE(testing::Message() << special << " in " << elements << " of " << name_of(dtype));
          const Bytes expected = stored(Simd::none, sums, elements, dtype, skew, false);
          for (const bool large : {false, true})
            ASSERT_TRUE(stored(best_simd(), sums, elements, dtype, skew, large) == expected) << skew;
        }
      }
    }
  }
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
