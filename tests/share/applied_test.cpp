// Results that the caller scales or discards, and spikes under the default options.

#include "share/balance.hpp"

namespace gradwire::test {
namespace {

const std::vector<TensorSpec> two_tensors{{"weight", 20'011}, {"other", 9001}};

/// Steps whose results are used by some factor, beside the true means under the same factors.
class Training {
 public:
  Training(Peer transport, Stream stream, const SharerOptions& options)
      : rig(transport, stream, two_tensors, options),
        transport_(transport),
        source_(Pattern::gaussian, *transport),
        missing_(rig.size()) {}

  /// Returns the distance of the result from the true mean.
  double average(float scale) {
    result = source_.next(rig.size(), scale);
    mean_ = mean_over_ranks(*transport_, result, rig.stream());
    rig.average(result);
    return distance(result, mean_);
  }

  /// Uses the last result, and leaves it to the caller to tell the Sharer.
  void use(float factor) {
    for (std::size_t index = 0; index < missing_.size(); ++index) {
      missing_[index] += static_cast<double>(factor) * (mean_[index] - static_cast<double>(result[index]));
    }
  }

  double step(float scale, float factor) {
    const double error = average(scale);
    use(factor);
    rig.sharer.applied(factor, rig.stream());
    return error;
  }

  /// Collective. Expects that what the used results lack is what the ranks owe, at the factor `usual`.
  void expect_nothing_lost(float usual) {
    EXPECT_THAT(rig.sharer.usual_factors(rig.stream()), testing::Each(usual));
    const Floats owed = mean_over_ranks(*transport_, rig.residuals(), rig.stream());
    std::vector<double> lost = missing_;
    for (std::size_t index = 0; index < lost.size(); ++index) lost[index] -= usual * owed[index];
    EXPECT_LT(norm(lost), 1e-3 * usual * std::sqrt(rig.size()));
  }

  SharerRig rig;
  Floats result;

 private:
  Peer transport_;
  Gradients source_;
  Floats mean_;
  std::vector<double> missing_;
};

/// The exchanges that round, and give every rank the whole result.
std::vector<SharerOptions> rounding_exchanges(const Transport& transport, const SharerOptions& base = {}) {
  std::vector<SharerOptions> all = each_exchange(transport, base);
  std::erase_if(all, [](const SharerOptions& options) {
    return options.exchange == Exchange::dense || options.exchange == Exchange::reduce_scatter;
  });
  return all;
}

double settled_error(Training& training, float scale, float factor) {
  double error = 0;
  for (int step = 0; step < 12; ++step) error = training.step(scale, factor);
  return error;
}

using Applied = RanksTest;

TEST_P(Applied, AResidualThatRestsKeepsItsWorth) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr float inverse_scale = 0x1p-8F;
    for (const bool packs : {false, true}) {
      Training training(transport, stream, rounding_exchanges(*transport, {.pack_residuals = packs}).front());
      Sharer& sharer = training.rig.sharer;
      training.step(1, inverse_scale);
      sharer.set_bits(dense_bits, stream);
      for (int step = 0; step < 4; ++step) training.step(1, 0);  // So nothing drains.
      for (const float factor : {inverse_scale / 8, 0.0F, 4 * inverse_scale}) {
        training.step(1, factor);
        static_cast<void>(training.rig.result_of(Floats(training.rig.size(), INFINITY)));
      }
      EXPECT_TRUE(sharer.budget().resting);
      training.expect_nothing_lost(inverse_scale);
      sharer.set_bits(1, stream);
      training.step(1, inverse_scale);
      training.expect_nothing_lost(inverse_scale);
    }
  });
}

TEST_P(Applied, ResultsThatAreCarriedIntoARestCanStillBeScaledOrDiscarded) {
  on_ranks([](Peer transport, Stream stream) {
    for (const auto& [factor, packs] : {std::pair{0.0F, false}, {0.0F, true}, {0.5F, false}}) {
      Training training(transport, stream, rounding_exchanges(*transport, {.pack_residuals = packs}).front());
      Sharer& sharer = training.rig.sharer;
      training.step(1, 1);
      sharer.set_bits(dense_bits, stream);
      for (int step = 0; step < 6; ++step) {
        training.average(1);
        training.use(factor);
        sharer.applied(step < 5 ? -1.0F : factor, stream);
      }
      training.step(1, 1);
      EXPECT_TRUE(sharer.budget().resting);
      training.expect_nothing_lost(factor == 0 ? 1 : 0.9F);
    }
  });
}

TEST_P(Applied, ResultsThatAreCarriedThroughARestDeliverTheResidualOnce) {
  on_ranks([](Peer transport, Stream stream) {
    Training training(transport, stream, rounding_exchanges(*transport).front());
    Sharer& sharer = training.rig.sharer;
    training.step(1, 1);
    sharer.set_bits(dense_bits, stream);
    for (int step = 0; step < 6; ++step) {
      training.average(0);
      training.use(0.5F);
      sharer.applied(-1, stream);
    }
    EXPECT_TRUE(sharer.budget().resting);
    sharer.set_bits(1, stream);
    EXPECT_EQ(training.step(0, 0.5F), 0);
    training.expect_nothing_lost(0.9F);
  });
}

TEST_P(Applied, NothingIsLostWhateverTheFactors) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : rounding_exchanges(*transport)) {
      SCOPED_TRACE(way_of(options));
      Training training(transport, stream, options);
      training.step(1, 0.5F);
      training.step(1, 0.25F);
      training.step(100, 0.004F);
      training.step(1, 0);
      training.step(3, 0.125F);
      training.step(1, 0.75F);
      training.expect_nothing_lost(0.75F);
    }
  });
}

TEST_P(Applied, ASteadyFactorChangesNoBit) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : rounding_exchanges(*transport)) {
      Training told(transport, stream, options);
      Training plain(transport, stream, options);
      for (const float factor : {NAN, 0x1p-16F, 0x1p-16F, NAN, 0x1p-16F}) {
        told.step(1, factor);
        plain.average(1);
        EXPECT_TRUE(same_bits(told.result, plain.result)) << way_of(options);
      }
    }
  });
}

TEST_P(Applied, AClippedSpikeIsGoneWithinTwoSteps) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : rounding_exchanges(*transport)) {
      for (const float usual : {1.0F, 0.01F}) {
        SCOPED_TRACE(testing::Message() << way_of(options) << " at " << usual);
        Training training(transport, stream, options);
        const double before = settled_error(training, 1, usual);
        const double limit = usual * norm(training.result);
        training.average(1000);
        const auto factor = static_cast<float>(limit / norm(training.result));
        training.use(factor);
        training.rig.sharer.applied(factor, stream);
        EXPECT_LT(training.step(1, usual), 2 * before);
        EXPECT_LT(training.step(1, usual), 1.75 * before);
        training.expect_nothing_lost(usual);
      }
    }
  });
}

TEST_P(Applied, ASpikeOrAFallThatIsNotClippedDrainsWholeWithinFortySteps) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : rounding_exchanges(*transport)) {
      for (const float earlier : {1.0F, 1000.0F}) {
        SCOPED_TRACE(testing::Message() << way_of(options) << " from " << earlier);
        Training training(transport, stream, options);
        const double before = settled_error(training, earlier, 1) / earlier;
        training.step(1000, 1);
        for (int step = 1; step < 40; ++step) training.step(1, 1);
        EXPECT_LT(training.step(1, 1), 2 * before);
        training.expect_nothing_lost(1);
        EXPECT_EQ(training.rig.sharer.stats(stream).codec.dropped_norm, 0);
      }
    }
  });
}

TEST_P(Applied, AFirstCallAfterStepsWithoutOneCountsAgainstOne) {
  on_ranks([](Peer transport, Stream stream) {
    Training training(transport, stream, rounding_exchanges(*transport).front());
    training.average(1);
    training.use(1);
    training.step(100, 0.01F);
    training.step(1, 1);
    training.expect_nothing_lost(1);
  });
}

TEST_P(Applied, ALossScaleThatWasNotGivenMayBackOff) {
  on_ranks([](Peer transport, Stream stream) {
    Training training(transport, stream, rounding_exchanges(*transport).front());
    const double before = settled_error(training, 0x1p16F, 0x1p-16F) * 0x1p-16;
    for (int overflow = 0; overflow < 6; ++overflow) {
      // Two passes make one step of the scaler.
      training.average(INFINITY);
      training.rig.sharer.applied(-1.0F, stream);
      training.average(INFINITY);
    }
    EXPECT_THAT(training.rig.sharer.usual_factors(stream), testing::Each(0x1p-10F));
    EXPECT_LT(training.step(0x1p10F, 0x1p-10F) * 0x1p-10, 1.25 * before);
    // This one is followed by no smaller scale.
    training.average(INFINITY);
    for (int step = 0; step < 8; ++step) training.step(0x1p10F, 0x1p-10F);
    training.expect_nothing_lost(0x1p-10F);
  });
}

TEST_P(Applied, ZeroOnTheDeviceUndoesCarriedStepsForItsOwnTensor) {
  on_ranks([](Peer transport, Stream stream) {
    const Buffer factors = upload(Floats{0, 1}, device());
    for (const SharerOptions& options : each_exchange(*transport, {.decay = 0.875, .track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig mixed(transport, stream, two_tensors, options);
      SharerRig skipping(transport, stream, two_tensors, options);
      SharerRig taking(transport, stream, two_tensors, options);
      Gradients source(Pattern::gaussian, *transport);
      const Floats first = source.next(mixed.size());
      for (SharerRig* rig : {&mixed, &skipping, &taking}) static_cast<void>(rig->result_of(first));
      for (const float scale : {100.0F, 1.0F}) {
        const Floats values = source.next(mixed.size(), scale);
        for (SharerRig* rig : {&mixed, &taking}) static_cast<void>(rig->result_of(values));
        mixed.sharer.applied(-1.0F, stream);
      }
      mixed.sharer.applied(factors.view(), stream);

      const Floats last = source.next(mixed.size());
      const std::array results{mixed.result_of(last), skipping.result_of(last), taking.result_of(last)};
      const std::array dropped{mixed.dropped(), skipping.dropped(), taking.dropped()};
      for (const std::size_t tensor : {0, 1}) {
        EXPECT_TRUE(same_bits(mixed.part(results[0], tensor), mixed.part(results[1 + tensor], tensor)));
        EXPECT_TRUE(same_bits(mixed.part(dropped[0], tensor), mixed.part(dropped[1 + tensor], tensor)));
      }
    }
  });
}

TEST_P(Applied, ALaterCallReplacesOneThatHasBeenRead) {
  on_ranks([](Peer transport, Stream stream) {
    Training training(transport, stream, rounding_exchanges(*transport).front());
    training.step(1, 1);
    training.average(10);
    for (const float factor : {0.5F, 0.0F, 0.0F}) {
      training.rig.sharer.applied(factor, stream);
      static_cast<void>(training.rig.sharer.stats(stream));
    }
    training.use(0.125F);
    training.rig.sharer.applied(0.125F, stream);
    training.step(1, 1);
    training.expect_nothing_lost(1);
  });
}

TEST_P(Applied, AnUndoThatIsTakenBackChangesNoBit) {
  on_ranks([](Peer transport, Stream stream) {
    const SharerOptions options =
        rounding_exchanges(*transport, {.decay = 0.875, .track_dropped = true}).front();
    Training wavering(transport, stream, options);
    Training firm(transport, stream, options);
    for (const float factor : {1.0F, 0.5F, 1.0F}) {
      wavering.step(1, 0);
      wavering.rig.sharer.synchronize(stream);
      wavering.rig.sharer.applied(factor, stream);
      firm.step(1, factor);
      EXPECT_TRUE(same_bits(wavering.result, firm.result));
    }
    const double dropped = firm.rig.sharer.stats(stream).codec.dropped_norm;
    EXPECT_NEAR(wavering.rig.sharer.stats(stream).codec.dropped_norm, dropped, 1e-6 * dropped);
    EXPECT_TRUE(same_bits(wavering.rig.dropped(), firm.rig.dropped()));
  });
}

TEST_P(Applied, ReadingBetweenItAndGiveBackChangesNoBit) {
  on_ranks([](Peer transport, Stream stream) {
    const auto residuals = [&](bool reads) {
      Training training(transport, stream, rounding_exchanges(*transport).front());
      for (const float factor : {1.0F, 0.125F}) training.step(1, factor);
      if (reads) training.rig.sharer.synchronize(stream);
      training.rig.sharer.give_back("other", training.rig.views[1], stream);
      training.rig.sharer.synchronize(stream);
      return training.rig.residuals();
    };
    EXPECT_TRUE(same_bits(residuals(false), residuals(true)));
  });
}

TEST_P(Applied, AResumeWithAFactorPendingIsBitExact) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : rounding_exchanges(*transport)) {
      SCOPED_TRACE(way_of(options));
      Training straight(transport, stream, options);
      Training saved(transport, stream, options);
      for (Training* training : {&straight, &saved}) {
        for (const float factor : {0.5F, 0.125F}) training->step(1, factor);
      }
      const std::vector<std::byte> state = saved.rig.sharer.state(stream);
      saved.rig.sharer = Sharer(transport, two_tensors, options);
      EXPECT_TRUE(saved.rig.sharer.restore(std::array{std::span(state)}, stream).exact);
      for (const float factor : {0.25F, 0.75F, 0.75F}) {
        for (Training* training : {&straight, &saved}) training->step(1, factor);
        EXPECT_TRUE(same_bits(saved.result, straight.result));
      }
    }
  });
}

TEST_P(Applied, RefusesWhatItCannotFollow) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    const auto refused = [](const char* text) { return fails_with(ErrorCode::invalid_argument, text); };
    const Buffer three = upload(Floats{1, 1, 1}, device());
    Sharer usual(transport, two_tensors);
    EXPECT_THAT([&] { usual.applied(three.view()); }, refused("each of the 2 tensors, not 3 float32"));
    EXPECT_THAT([&] { usual.applied(ConstView{nullptr, 1, DType::float32, device()}); }, refused("is null"));
    Sharer lean(transport, two_tensors, {.rollback = false});
    EXPECT_THAT([&] { lean.applied(1.0F); }, refused("needs the option rollback"));
    Sharer nd4j(transport, two_tensors, nd4j_way);
    EXPECT_THAT([&] { nd4j.applied(1.0F); }, refused("nd4j"));
  });
}

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(Applied);

}  // namespace
}  // namespace gradwire::test
