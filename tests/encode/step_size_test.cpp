// How the step size and the guard behave over many steps.

#include "encode/codec_rig.hpp"

namespace gradwire::test {
namespace {

constexpr int elements = 100'000;
constexpr std::array noisy_patterns{Pattern::gaussian, Pattern::heavy_tailed, Pattern::mostly_zero,
                                    Pattern::uneven_rows, Pattern::one_in_ten};

class StepSize : public DeviceTest {
 protected:
  /// The L2 error of each step, in units of that step's scale.
  template <class Scale>
  static std::vector<double> errors(CodecRig& rig, Pattern pattern, int steps, Scale scale) {
    GradientSource source(pattern, elements, 8);
    std::vector<double> all;
    for (int step = 0; step < steps; ++step) {
      const Floats gradient = source.next(elements, scale(step));
      all.push_back(distance(rig.round_trip(gradient), gradient) / scale(step));
    }
    return all;
  }

  /// The scale changes at step 30. From 10 steps later on, errors must be as they were before.
  template <class Scale>
  void expect_recovery(Scale scale) {
    for (const Pattern pattern : noisy_patterns) {
      for (const double bits : {0.125, 0.5, 1.0, 4.0}) {
        CodecRig rig(device(), stream(), elements, {.bits = bits, .guard = true});
        const std::vector<double> all = errors(rig, pattern, 50, scale);
        const double before = *std::max_element(all.begin() + 10, all.begin() + 30);
        EXPECT_LT(*std::max_element(all.begin() + 39, all.end()), 1.5 * before)
            << name_of(pattern) << " at " << bits;
      }
    }
  }
};

TEST_P(StepSize, RecoversFromOneHugeGradient) {
  expect_recovery([](int step) { return step == 30 ? 1000.0F : 1.0F; });
}

TEST_P(StepSize, RecoversFromALastingFall) {
  expect_recovery([](int step) { return step < 30 ? 1.0F : 0.001F; });
}

TEST_P(StepSize, FollowsALastingRise) {
  expect_recovery([](int step) { return step < 30 ? 1.0F : 1000.0F; });
}

TEST_P(StepSize, ByDefaultASpikeOrAFallDrainsWholeWithinFortySteps) {
  for (const Pattern pattern : {Pattern::gaussian, Pattern::heavy_tailed, Pattern::uneven_rows}) {
    for (const float earlier : {1.0F, 1000.0F}) {
      CodecRig rig(device(), stream(), elements);
      const std::vector<double> all = errors(rig, pattern, 75, [&](int step) {
        return step == 30 ? 1000.0F : std::max(step < 30 ? earlier : 0, 1.0F);
      });
      const double before = *std::max_element(all.begin() + 10, all.begin() + 30);
      EXPECT_GT(all[32], 10 * before);
      EXPECT_LT(*std::max_element(all.begin() + 70, all.end()), 1.5 * before) << name_of(pattern);
      EXPECT_EQ(rig.stats().dropped_norm, 0);
    }
  }
}

TEST_P(StepSize, TheGuardLeavesOrdinaryGradientsAlone) {
  std::mt19937 random(9);
  Floats jitter(120);
  for (float& scale : jitter) scale = std::lognormal_distribution<float>(0, 1)(random);
  const std::vector<std::pair<std::string, std::function<float(int)>>> schedules{
      {"steady", [](int) { return 1.0F; }},
      {"growing", [](int step) { return std::pow(1.2F, static_cast<float>(step)); }},
      {"slowly falling", [](int step) { return std::pow(0.96F, static_cast<float>(step)); }},
      {"one 50-fold", [](int step) { return step == 30 ? 50.0F : 1.0F; }},
      {"rare", [](int step) { return step % 25 == 3 ? 1.0F : 0.0F; }},
      {"uneven", [&](int step) { return jitter[step]; }}};
  for (const auto& [name, scale] : schedules) {
    for (const Pattern pattern : noisy_patterns) {
      for (const double bits : {0.125, 1.0}) {
        CodecRig rig(device(), stream(), elements, {.bits = bits, .guard = true});
        GradientSource source(pattern, elements, 10);
        for (int step = 0; step < 120; ++step) rig.encode(source.next(elements, scale(step)));
        EXPECT_EQ(rig.stats().guard_clips, 0) << name << " " << name_of(pattern) << " at " << bits;
      }
    }
  }
}

TEST_P(StepSize, TheGuardLeavesRareDenseStepsAmongSparseOnesAlone) {
  CodecRig rig(device(), stream(), elements, {.guard = true});
  GradientSource dense(Pattern::gaussian, elements, 11);
  GradientSource sparse(Pattern::mostly_zero, elements, 12);
  for (int step = 0; step < 100; ++step) rig.encode((step % 20 == 0 ? dense : sparse).next(elements));
  EXPECT_EQ(rig.stats().guard_clips, 0);
}

TEST_P(StepSize, RecoversFromASpikeInPartOfATensor) {
  CodecRig rig(device(), stream(), elements, {.bits = 0.125, .guard = true});
  GradientSource source(Pattern::gaussian, elements, 15);
  std::vector<double> all;
  for (int step = 0; step < 40; ++step) {
    Floats gradient = source.next(elements);
    if (step == 30) source.fill(std::span(gradient).first(elements / 4), 1000);
    all.push_back(distance(rig.round_trip(gradient), gradient));
  }
  EXPECT_LT(all[39], 1.5 * *std::max_element(all.begin(), all.begin() + 30));
}

TEST_P(StepSize, TheGuardStandsDownWhenLargeGradientsKeepComing) {
  CodecRig rig(device(), stream(), elements, {.guard = true});
  errors(rig, Pattern::gaussian, 200, [](int step) { return step % 20 == 0 ? 1.0F : 1e-6F; });
  EXPECT_EQ(rig.stats().guard_clips, 2);
}

TEST_P(StepSize, ABlowUpLeavesNoTrace) {
  for (const int when : {0, 10}) {
    for (const bool guard : {true, false}) {
      CodecRig rig(device(), stream(), elements, {.guard = guard});
      GradientSource source(Pattern::gaussian, elements, 16);
      for (int step = 0; step < 20; ++step) {
        const bool blown_up = step == when || step == when + 1;
        Floats gradient = source.next(elements, blown_up ? 1e30F : 1);
        if (blown_up) gradient[5] = INFINITY;
        const Floats result = rig.round_trip(gradient);
        EXPECT_TRUE(blown_up ? std::isnan(result[0]) : norm(result) < 4 * norm(gradient)) << "step " << step;
      }
      EXPECT_EQ(rig.stats().guard_clips, 0);
    }
  }
}

TEST_P(StepSize, WhatFloat16CannotHoldStaysOwed) {
  CodecRig rig(device(), stream(), {{"weight", elements, DType::float16}}, {.bits = 0.5});
  GradientSource source(Pattern::gaussian, elements, 17);
  Floats put_in(elements);
  Floats got_out(elements);
  for (int step = 0; step < 30; ++step) {
    Floats gradient = source.next(elements, 16'000);
    for (float& value : gradient) value = widen(narrow<Float16>(value));
    std::ranges::transform(put_in, gradient, put_in.begin(), std::plus{});
    std::ranges::transform(got_out, rig.round_trip(gradient), got_out.begin(), std::plus{});
  }
  std::ranges::transform(got_out, rig.residual(), got_out.begin(), std::plus{});
  EXPECT_LT(distance(got_out, put_in), 2e-3 * norm(put_in));
}

TEST_P(StepSize, AFewHotElementsSeldomRunIntoTheHighestLevel) {
  constexpr int length = 1'000'000;
  CodecRig rig(device(), stream(), length);
  GradientSource source(Pattern::gaussian, 1, 18);
  Floats gradient(length);
  int late = 0;
  for (int step = 0; step < 100; ++step) {
    gradient[77] = source.next(1)[0];
    late += std::abs(rig.round_trip(gradient)[77] - gradient[77]) > 0.01 ? 1 : 0;
  }
  EXPECT_LE(late, 6);
}

TEST_P(StepSize, WhatIsOwedArrivesAfterGradientsStop) {
  for (const Pattern pattern : all_patterns) {
    CodecRig rig(device(), stream(), elements);
    const Floats gradient = GradientSource(pattern, elements, 13).next(elements);
    Floats total = rig.round_trip(gradient);
    for (int step = 0; step < 80; ++step) {
      std::ranges::transform(total, rig.round_trip(Floats(elements)), total.begin(), std::plus{});
    }
    EXPECT_LE(distance(total, gradient), 3e-3 * norm(gradient)) << name_of(pattern);
    for (int index = 0; index < elements; ++index) ASSERT_TRUE(gradient[index] != 0 || total[index] == 0);
  }
}

TEST_P(StepSize, ALoneElementThatTheSampleMissesIsSent) {
  constexpr int length = 3'000'000;
  for (const float value : {1e-20F, 1e20F}) {
    CodecRig rig(device(), stream(), length);
    Floats gradient(length);
    gradient[1'234'567] = value;
    EXPECT_NEAR(rig.round_trip(gradient)[1'234'567], value, 1e-4 * value) << "the first step";

    // Far larger than anything before, it may run into the highest level and take a second step.
    gradient[1'234'567] = 0;
    gradient[7] = 1e6F * value;
    const float first = rig.round_trip(gradient)[7];
    EXPECT_NEAR(first + rig.round_trip(Floats(length))[7], gradient[7], 1e-3 * gradient[7]);
  }
}

TEST_P(StepSize, ConstantTilesTakeTurns) {
  constexpr int length = 100 * 4096;
  CodecRig rig(device(), stream(), length, {.bits = 0.125});
  Floats total(length);
  for (int step = 0; step < 100; ++step) {
    std::ranges::transform(total, rig.round_trip(Floats(length, 1)), total.begin(), std::plus{});
  }
  // A slot holds 5 tiles of the 100, so each is served about every 20 steps.
  EXPECT_GE(std::ranges::min(total), 70);
  EXPECT_LE(std::ranges::max(total), 115);
  EXPECT_GT(rig.stats().deferred_tiles, 0);
}

TEST_P(StepSize, SlotsAreNearlyFullAndFewTilesWait) {
  constexpr int length = 200 * 4096;
  for (const Pattern pattern : {Pattern::gaussian, Pattern::heavy_tailed, Pattern::uneven_rows}) {
    for (const double bits : {1.0, 2.0, 8.0}) {
      CodecRig rig(device(), stream(), length, {.bits = bits});
      GradientSource source(pattern, length, 14);
      for (int step = 0; step < 15; ++step) rig.encode(source.next(length));
      const CodecStats stats = rig.stats();
      if (bits < 8) {
        EXPECT_GT(stats.slot_fill, 0.9) << name_of(pattern) << " at " << bits;
      }
      EXPECT_LT(stats.deferred_tiles, 0.02 * 200 * 15) << name_of(pattern) << " at " << bits;
    }
  }
}

TEST_P(StepSize, AtALowBudgetFewTilesWaitWhileTheGradientHoldsOrFallsALittle) {
  constexpr int steps = 300;
  constexpr int tiles = 25;
  for (const Pattern pattern : {Pattern::gaussian, Pattern::heavy_tailed}) {
    for (const double bits : {0.125, 0.25, 0.5}) {
      CodecRig rig(device(), stream(), elements, {.bits = bits});
      GradientSource source(pattern, elements, 19);
      for (int step = 0; step < steps; ++step) rig.encode(source.next(elements, step < 200 ? 1.0F : 0.25F));
      const CodecStats stats = rig.stats();
      EXPECT_LT(stats.deferred_tiles, 0.02 * tiles * steps) << name_of(pattern) << " at " << bits;
      // A residual is within half a step, and a step is sent for each step's worth of gradient.
      EXPECT_LT(stats.residual_norm, norm(source.next(elements)) / (2 * stats.density));
    }
  }
}

TEST_P(StepSize, AtALowBudgetAStaleResidualStillDrains) {
  CodecRig rig(device(), stream(), elements, {.bits = 0.25, .guard = false});
  const std::vector<double> all =
      errors(rig, Pattern::gaussian, 300, [](int step) { return step == 100 ? 1e4F : 1.0F; });
  EXPECT_GT(all[105], 100 * all[99]);
  EXPECT_LT(all.back(), 10 * all[99]);
}

GRADWIRE_ON_ALL_DEVICES(StepSize);

}  // namespace
}  // namespace gradwire::test
