// The law of docs/design.md: what went in is what came out, plus what is owed, plus what was counted as
// dropped.

#include "share/sharer_rig.hpp"

namespace gradwire::test {
namespace {

struct Case {
  Pattern pattern;
  float scale;
  float jump;  ///< The factor on the scale from the middle of the run on.
  std::int64_t elements;
};

std::vector<Case> all_cases() {
  std::vector<Case> cases{
      {Pattern::gaussian, 1, 1, 0}, {Pattern::gaussian, 1, 1, 1}, {Pattern::gaussian, 1, 1, 1025}};
  constexpr std::int64_t elements = (3 * 4096) + 57;
  cases.push_back({Pattern::all_zero, 1, 1, elements});
  for (const Pattern pattern :
       {Pattern::gaussian, Pattern::heavy_tailed, Pattern::mostly_zero, Pattern::constant}) {
    for (const float scale : {1e-20F, 1e20F}) cases.push_back({pattern, scale, 1, elements});
    for (const float jump : {1e3F, 1e-3F}) cases.push_back({pattern, 1, jump, elements});
  }
  return cases;
}

/// One rank's sums for one tensor.
struct Ledger {
  explicit Ledger(const Case& of, unsigned seed)
      : test(of), source(of.pattern, of.elements, seed), put_in(of.elements), got_out(of.elements) {}

  Case test;
  GradientSource source;
  std::vector<double> put_in;
  std::vector<double> got_out;
  double recent_norm = 0;  ///< The largest of a gradient at the current scale.
};

void add_to(std::vector<double>& sums, std::span<const float> values, double sign = 1) {
  for (std::size_t index = 0; index < sums.size(); ++index) sums[index] += sign * values[index];
}

void expect_balance(Transport& transport, Sharer& sharer, const std::string& name, const Ledger& ledger,
                    Stream stream) {
  std::vector<double> delivered = ledger.put_in;
  add_to(delivered, download(sharer.residual(name), stream), -1);
  add_to(delivered, download(sharer.dropped(name), stream), -1);
  const double error = distance(mean_over_ranks(transport, delivered), ledger.got_out);
  EXPECT_LE(error, 1e-5 * norm(mean_over_ranks(transport, ledger.put_in))) << name;
  EXPECT_TRUE(same_on_all_ranks(transport, ledger.got_out)) << name;
}

void run_cases(Peer transport, Stream stream, const SharerOptions& options, int steps) {
  std::vector<TensorSpec> tensors;
  std::vector<Ledger> ledgers;
  for (const Case& test : all_cases()) {
    tensors.push_back(
        {testing::PrintToString(std::tuple(name_of(test.pattern), test.scale, test.jump, test.elements)),
         test.elements});
    ledgers.emplace_back(test, (100 * transport->rank()) + ledgers.size());
  }
  SharerRig rig(transport, stream, tensors, options);
  Floats values(rig.buffer.size());
  const auto for_each_tensor = [&](auto body) {
    std::span<float> rest = values;
    for (std::size_t index = 0; index < ledgers.size(); rest = rest.subspan(tensors[index++].elements)) {
      body(tensors[index].name, ledgers[index], rest.first(tensors[index].elements));
    }
  };
  for (int step = 0; step < steps; ++step) {
    const bool look = step % 20 == 19;
    for_each_tensor([&](const std::string&, Ledger& ledger, std::span<float> gradient) {
      ledger.source.fill(gradient, ledger.test.scale * (step < steps / 2 ? 1 : ledger.test.jump));
      add_to(ledger.put_in, gradient);
      if (step == steps / 2) ledger.recent_norm = 0;
      if (look) ledger.recent_norm = std::max(ledger.recent_norm, norm(gradient));
    });
    rig.average(values);
    for_each_tensor([&](const std::string& name, Ledger& ledger, std::span<float> result) {
      add_to(ledger.got_out, result);
      // An encoder that sends nothing also obeys the law.
      if (look) {
        EXPECT_LE(norm(download(rig.sharer.residual(name), stream)), 5 * ledger.recent_norm)
            << name << " at step " << step;
      }
    });
  }
  for_each_tensor([&](const std::string& name, const Ledger& ledger, std::span<float>) {
    expect_balance(*transport, rig.sharer, name, ledger, stream);
    if (ledger.test.jump >= 1 || !options.guard) {
      EXPECT_EQ(norm(download(rig.sharer.dropped(name), stream)), 0) << name;
    }
  });
}

using Conservation = RanksTest;

TEST_P(Conservation, HoldsForGather) {
  on_ranks([](Peer transport, Stream stream) {
    // The transport only moves bytes, so the long run need not be repeated where steps are slow.
    run_cases(transport, stream, {.track_dropped = true}, transport->name() == "in-process" ? 1000 : 80);
  });
}

TEST_P(Conservation, HoldsForDense) {
  on_ranks([](Peer transport, Stream stream) {
    run_cases(transport, stream, {.exchange = Exchange::dense, .guard = false, .track_dropped = true}, 20);
  });
}

/// Runs one heavy-tailed tensor, and gives `look` the Sharer, the number and the result of each step.
template <class Look>
void run_one_tensor(Peer transport, Stream stream, SharerOptions options, int steps, Look look) {
  const Case test{Pattern::heavy_tailed, 1, 1, 10'001};
  options.track_dropped = true;
  SharerRig rig(transport, stream, {{"weight", test.elements}}, options);
  Ledger ledger(test, transport->rank());
  for (int step = 0; step < steps; ++step) {
    Floats values = ledger.source.next(test.elements);
    add_to(ledger.put_in, values);
    rig.average(values);
    add_to(ledger.got_out, values);
    look(rig.sharer, step, values);
  }
  expect_balance(*transport, rig.sharer, "weight", ledger, stream);
}

float largest_size(const Floats& values) {
  return std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
}

TEST_P(Conservation, HoldsForNd4jWhoseClippingBoundsTheResidual) {
  on_ranks([](Peer transport, Stream stream) {
    for (const auto policy :
         {ThresholdPolicy::fixed, ThresholdPolicy::adaptive, ThresholdPolicy::target_sparsity}) {
      double threshold = 2;
      run_one_tensor(transport, stream, {.nd4j = Nd4jOptions{.policy = policy, .threshold = threshold}},
                     transport->name() == "in-process" ? 300 : 11,
                     [&](Sharer& sharer, int step, const Floats&) {
                       const SharerStats stats = sharer.stats(stream);
                       if (step > 0 && step % 5 == 0) {
                         EXPECT_LE(largest_size(download(sharer.residual("weight"), stream)),
                                   static_cast<float>(5 * threshold));
                         EXPECT_GT(stats.codec.dropped_norm, 0);
                       }
                       threshold = stats.nd4j.threshold;
                     });
    }
  });
}

TEST_P(Conservation, HoldsWithAFixedStepAndEachRounding) {
  on_ranks([](Peer transport, Stream stream) {
    for (const Rounding rounding : {Rounding::nearest, Rounding::toward_zero}) {
      run_one_tensor(transport, stream, {.bits = max_fixed_step_bits, .rounding = rounding, .step = 4}, 5,
                     [&](Sharer& sharer, int /*step*/, const Floats& /*result*/) {
                       EXPECT_NEAR(largest_size(download(sharer.residual("weight"), stream)),
                                   rounding == Rounding::nearest ? 1.9 : 3.9, 0.1001);
                     });
    }
  });
}

TEST_P(Conservation, HoldsWithDecay) {
  on_ranks([](Peer transport, Stream stream) {
    Floats decayed(10'001);
    run_one_tensor(
        transport, stream, {.guard = false, .rounding = Rounding::toward_zero, .decay = 0.75}, 10,
        [&](Sharer& sharer, int /*step*/, const Floats& result) {
          EXPECT_GT(norm(result), 0);
          EXPECT_LE(distance(download(sharer.dropped("weight"), stream), decayed), 1e-5 * norm(decayed));
          std::ranges::transform(decayed, download(sharer.residual("weight"), stream), decayed.begin(),
                                 [](float sum, float owed) { return sum + (0.25F * owed); });
        });
  });
}

TEST_P(Conservation, HoldsAcrossStepsThatAreNotFinite) {
  on_ranks([](Peer transport, Stream stream) {
    for (SharerOptions options : all_ways_to_share) {
      options.track_dropped = true;
      const Case test{Pattern::gaussian, 1, 1, 20'000};
      SharerRig rig(transport, stream, {{"weight", test.elements}, {"bias", 3}}, options);
      Ledger ledger(test, transport->rank());
      for (int step = 0; step < 8; ++step) {
        Floats values = ledger.source.next(test.elements + 3);
        const bool spoiled = step == 2 || step == 4 || step == 5;
        const std::size_t where = step == 4 ? test.elements + 1 : 9000;
        values[where] = 0;
        add_to(ledger.put_in, values);
        if (spoiled && transport->rank() == step % transport->size())
          values[where] = step == 2 ? INFINITY : NAN;
        rig.average(values);
        EXPECT_EQ(std::ranges::count_if(values, [](float value) { return std::isnan(value); }),
                  spoiled ? values.size() : 0);
        if (!spoiled) add_to(ledger.got_out, values);
      }
      expect_balance(*transport, rig.sharer, "weight", ledger, stream);
      EXPECT_EQ(rig.sharer.stats(stream).codec.skipped_steps, 3);
    }
  });
}

GRADWIRE_ON_ALL_TRANSPORTS(Conservation);

}  // namespace
}  // namespace gradwire::test
