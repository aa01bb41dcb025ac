// Every exchange delivers what it was given, or owes it, or counts it as dropped.

#include "share/balance.hpp"

namespace gradwire::test {
namespace {

struct Case {
  Pattern pattern;
  float scale;
  float jump;  ///< The factor on the scale from the middle of the run on.
  std::int64_t elements;
};

std::vector<Case> all_cases(int ranks) {
  std::vector<Case> cases{{Pattern::gaussian, 1, 1, 0},
                          {Pattern::gaussian, 1, 1, 1},
                          {Pattern::gaussian, 1, 1, 1025},
                          {Pattern::heavy_tailed, 1, 1e-3F, (std::min(ranks, 3) * shard_elements) + 1237}};
  constexpr std::int64_t elements = (3 * 4096) + 59;
  cases.push_back({Pattern::all_zero, 1, 1, elements});
  for (const Pattern pattern :
       {Pattern::gaussian, Pattern::heavy_tailed, Pattern::mostly_zero, Pattern::constant}) {
    for (const float scale : {1e-20F, 1e20F}) cases.push_back({pattern, scale, 1, elements});
    for (const float jump : {1e3F, 1e-3F}) cases.push_back({pattern, 1, jump, elements});
  }
  return cases;
}

/// How many ranks' gradients may be summed in one residual.
int ranks_in_a_residual(const SharerOptions& options, int ranks) {
  return options.exchange == Exchange::sharded || options.exchange == Exchange::two_level ? ranks : 1;
}

void run_cases(Peer transport, Stream stream, const SharerOptions& options, int steps) {
  const std::vector<Case> cases = all_cases(transport->ranks());
  std::vector<TensorSpec> tensors;
  std::vector<GradientSource> sources;
  for (const Case& test : cases) {
    tensors.push_back(
        {testing::PrintToString(std::tuple(name_of(test.pattern), test.scale, test.jump, test.elements)),
         test.elements});
    sources.emplace_back(test.pattern, test.elements, (100 * transport->rank()) + sources.size());
  }
  SharerRig rig(transport, stream, tensors, options);
  Balance balance(*transport, rig);
  Floats values(rig.size());
  std::vector<double> recent_norms(cases.size());  // The largest of a gradient at the current scale.
  const double bound = 5.0 * ranks_in_a_residual(options, transport->ranks());
  for (int step = 0; step < steps; ++step) {
    const bool look = step % 20 == 19;
    for (std::size_t tensor = 0; tensor < cases.size(); ++tensor) {
      const std::span<float> gradient = rig.part(values, tensor);
      sources[tensor].fill(gradient, cases[tensor].scale * (step < steps / 2 ? 1 : cases[tensor].jump));
      if (step == steps / 2) recent_norms[tensor] = 0;
      if (look) recent_norms[tensor] = std::max(recent_norms[tensor], norm(gradient));
    }
    balance.average(values);
    const bool drains = !options.guard && step >= steps / 2 && step < (steps / 2) + 40;
    if (!look || drains) continue;
    // An encoder that sends nothing also obeys the law.
    const Floats owed = rig.residuals();
    for (std::size_t tensor = 0; tensor < cases.size(); ++tensor) {
      EXPECT_LE(norm(rig.part(owed, tensor)), bound * recent_norms[tensor])
          << tensors[tensor].name << " at step " << step;
    }
  }
  balance.expect_balance();
  const Floats dropped = rig.dropped();
  for (std::size_t tensor = 0; tensor < cases.size(); ++tensor) {
    if (!options.guard || cases[tensor].jump >= 1 || options.exchange == Exchange::dense) {
      EXPECT_EQ(norm(rig.part(dropped, tensor)), 0) << tensors[tensor].name;
    }
  }
}

using Conservation = RanksTest;

TEST_P(Conservation, HoldsForEveryKindOfGradient) {
  on_ranks([](Peer transport, Stream stream) {
    for (SharerOptions options : each_exchange(*transport, {.track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      int steps = options.exchange == Exchange::dense ? 4 : 40;
      if (has_quick_steps(*transport) && ranks() == 3) {
        if (options.exchange == Exchange::gather) steps = 1000;
        if (options.exchange == Exchange::sharded) steps = 200;
      }
      options.guard = steps <= 40;  // A short run has no time to drain what a fall leaves.
      run_cases(transport, stream, options, steps);
    }
  });
}

TEST_P(Conservation, ResultsFollowTheMeanClosely) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport, {.track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, model(ranks()), options);
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      for (int step = 0; step < 10; ++step) {
        Floats values = source.next(rig.size());
        balance.average(values);
      }
      balance.expect_balance();
      EXPECT_EQ(norm(rig.dropped()), 0);
      // By the law this is all that the sum of the results lacks. One step's mean has a norm of
      // sqrt(elements / ranks).
      const Floats mean = mean_over_ranks(*transport, rig.residuals(), stream);
      const double limit = options.exchange == Exchange::dense ? 0 : 2;
      for (const std::size_t tensor : {0, 2}) {
        EXPECT_LE(norm(rig.part(mean, tensor)),
                  limit * std::sqrt(1.0 * rig.tensors[tensor].elements / ranks()));
      }
    }
  });
}

float largest_size(const Floats& values) {
  return std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
}

/// Runs heavy-tailed gradients, and gives `look` the rig, the number and the result of each step.
template <class Look>
void run_model(Peer transport, Stream stream, const std::vector<TensorSpec>& tensors, SharerOptions options,
               int steps, Look look) {
  SCOPED_TRACE(way_of(options));
  options.track_dropped = true;
  SharerRig rig(transport, stream, tensors, options);
  Balance balance(*transport, rig);
  Gradients source(Pattern::heavy_tailed, *transport);
  for (int step = 0; step < steps; ++step) {
    Floats values = source.next(rig.size());
    balance.average(values);
    look(rig, step, values);
  }
  balance.expect_balance();
}

TEST_P(Conservation, HoldsWithAFixedStepAndEachRounding) {
  on_ranks([](Peer transport, Stream stream) {
    for (const Rounding rounding : {Rounding::nearest, Rounding::toward_zero}) {
      for (const SharerOptions& options :
           each_exchange(*transport, {.bits = max_fixed_step_bits, .rounding = rounding, .step_size = 4})) {
        if (options.exchange == Exchange::dense) continue;
        run_model(transport, stream, model(ranks()), options, 3, [&](SharerRig& rig, int, const Floats&) {
          const float largest = largest_size(rig.residuals());
          // The owner of a scattered shard rounds nothing.
          if (options.exchange == Exchange::reduce_scatter && ranks() == 1) {
            EXPECT_EQ(largest, 0);
          } else {
            EXPECT_NEAR(largest, rounding == Rounding::nearest ? 1.9 : 3.9, 0.1001);
          }
        });
      }
    }
  });
}

TEST_P(Conservation, HoldsWithDecay) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options :
         each_exchange(*transport, {.guard = false, .rounding = Rounding::toward_zero, .decay = 0.75})) {
      Floats decayed;
      run_model(transport, stream, model(ranks()), options, 4,
                [&](SharerRig& rig, int, const Floats& result) {
                  decayed.resize(rig.size());
                  EXPECT_GT(norm(result), 0);
                  EXPECT_LE(distance(rig.dropped(), decayed), 1e-5 * norm(decayed));
                  std::ranges::transform(decayed, rig.residuals(), decayed.begin(),
                                         [](float sum, float owed) { return sum + (0.25F * owed); });
                });
    }
  });
}

TEST_P(Conservation, HoldsAtTheLeastAndTheLargestBudget) {
  on_ranks([](Peer transport, Stream stream) {
    for (const double bits : {min_bits, 0.25, max_bits}) {
      for (const SharerOptions& options : each_exchange(*transport, {.bits = bits})) {
        if (options.exchange == Exchange::dense || options.exchange == Exchange::gather) continue;
        run_model(transport, stream, model(ranks()), options, 2,
                  [](SharerRig& rig, int, const Floats& result) { EXPECT_GT(norm(rig.part(result, 0)), 0); });
      }
    }
  });
}

TEST_P(Conservation, SixteenBitGradientsWithoutShapingGiveTheFloat32ResultRoundedOnce) {
  on_ranks([](Peer transport, Stream stream) {
    std::vector<TensorSpec> tensors = model(ranks());
    bool flip = false;
    for (const SharerOptions& options : each_exchange(*transport, {.shaping = false})) {
      SCOPED_TRACE(way_of(options));
      SharerRig wide(transport, stream, model(ranks()), options);
      Gradients source(Pattern::gaussian, *transport);
      flip = !flip;
      tensors[0].dtype = tensors[3].dtype = flip ? DType::float16 : DType::bfloat16;
      tensors[2].dtype = tensors[4].dtype = flip ? DType::bfloat16 : DType::float16;
      SharerRig mixed(transport, stream, tensors, options);
      const auto rounded = [&](Floats values) {
        mixed.put(values);
        mixed.get(values);
        return values;
      };
      for (int step = 0; step < 3; ++step) {
        const Floats values = rounded(source.next(wide.size()));
        const Floats expected = rounded(wide.result_of(values));
        EXPECT_TRUE(same_bits(mixed.result_of(values), expected));
      }
      EXPECT_TRUE(same_bits(mixed.residuals(), wide.residuals()));
    }
  });
}

TEST_P(Conservation, LargeFloat16ValuesDoNotOverflow) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport, {.bits = 8})) {
      SharerRig rig(transport, stream, {{"weight", 70'001, DType::float16}, {"bias", 3, DType::float16}},
                    options);
      const Floats result = rig.result_of(Floats(rig.size(), 60'000));
      EXPECT_THAT(result, testing::Each(testing::FloatNear(60'000, 6000))) << way_of(options);
    }
  });
}

TEST_P(Conservation, AStepNeedsNoElements) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport)) {
      for (const auto& tensors : {std::vector<TensorSpec>{}, std::vector<TensorSpec>{{"none", 0}}}) {
        SharerRig rig(transport, stream, tensors, options);
        rig.step();
        EXPECT_EQ(rig.sharer.stats(stream).steps, 1) << way_of(options);
      }
    }
  });
}

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(Conservation);

using Nd4jConservation = RanksTest;

TEST_P(Nd4jConservation, HoldsWhileClippingBoundsTheResidual) {
  on_ranks([](Peer transport, Stream stream) {
    for (const auto policy :
         {ThresholdPolicy::fixed, ThresholdPolicy::adaptive, ThresholdPolicy::target_sparsity}) {
      double threshold = 2;
      run_model(transport, stream, {{"weight", 10'001}},
                {.nd4j = Nd4jOptions{.policy = policy, .threshold = threshold}},
                has_quick_steps(*transport) ? 300 : 11, [&](SharerRig& rig, int step, const Floats&) {
                  const SharerStats stats = rig.sharer.stats(stream);
                  if (step > 0 && step % 5 == 0) {
                    EXPECT_LE(largest_size(rig.residuals()), static_cast<float>(5 * threshold));
                    EXPECT_GT(stats.codec.dropped_norm, 0);
                  }
                  threshold = stats.nd4j_threshold;
                });
    }
  });
}

GRADWIRE_ON_ALL_TRANSPORTS(Nd4jConservation);

}  // namespace
}  // namespace gradwire::test
