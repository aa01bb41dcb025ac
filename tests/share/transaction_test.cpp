// Steps that are not finite, with and without rollback, and the loss scale.

#include "share/balance.hpp"

namespace gradwire::test {
namespace {

/// One bad element of model().
struct Accident {
  int rank;
  std::size_t tensor;
  std::int64_t element;
  float value;
};

/// One in each bucket of three_buckets(). Where steps are quick and ranks few, each happens on every rank,
/// and so both to the element's owner and to the others.
std::vector<Accident> accidents(const Transport& transport) {
  const int ranks = transport.ranks();
  std::vector<Accident> all;
  for (int shift = 0; shift < (has_quick_steps(transport) && ranks <= 4 ? ranks : 1); ++shift) {
    all.push_back({shift, 0, (ranks * shard_elements) + 1236, INFINITY});
    all.push_back({(shift + 1) % ranks, 2, 5000, NAN});
    all.push_back({(shift + 2) % ranks, 4, 0, -INFINITY});
  }
  return all;
}

/// Expects NaN in this rank's results for exactly the tensors that share a bucket with `spoiled`.
void expect_nan_in_bucket(const SharerRig& rig, const Floats& result, const Grouping& grouping,
                          std::size_t spoiled) {
  for (std::size_t tensor = 0; tensor < rig.tensors.size(); ++tensor) {
    const bool together =
        grouping.empty() || std::ranges::any_of(grouping, [&](const auto& bucket) {
          return std::ranges::count(bucket, tensor) > 0 && std::ranges::count(bucket, spoiled) > 0;
        });
    const std::span<const float> own = rig.own_part(result, tensor);
    EXPECT_EQ(count_nan(own), together ? own.size() : 0) << "tensor " << tensor << ", spoiled " << spoiled;
  }
}

void expect_same_state(SharerRig& left, SharerRig& right) {
  EXPECT_TRUE(same_bits(left.residuals(), right.residuals()));
  EXPECT_TRUE(same_bits(left.dropped(), right.dropped()));
}

using Transactions = RanksTest;

TEST_P(Transactions, WithoutRollbackABucketThatIsNotFiniteIsCountedAsDropped) {
  on_ranks([](Peer transport, Stream stream) {
    for (SharerOptions options : each_exchange_and_codec(*transport)) {
      SCOPED_TRACE(way_of(options));
      options.rollback = false;
      options.track_dropped = true;
      SharerRig rig(transport, stream, model(ranks()), options);
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      int skipped = 0;
      for (const Grouping& grouping : {Grouping{}, three_buckets()}) {
        if (options.nd4j && !grouping.empty()) continue;
        rig.group(grouping);
        for (const Accident& accident : accidents(*transport)) {
          Floats values = source.next(rig.size());
          // A float32 sum loses what the other ranks hold at the same place.
          float& place = rig.part(values, accident.tensor)[accident.element];
          place = 0;
          balance.offer(values);
          if (transport->rank() == accident.rank) place = accident.value;
          rig.average(values);
          expect_nan_in_bucket(rig, values, grouping, accident.tensor);
          std::ranges::replace_if(values, [](float value) { return std::isnan(value); }, 0.0F);
          balance.receive(values);
          ++skipped;
        }
        Floats values = source.next(rig.size());
        balance.average(values);
        EXPECT_TRUE(std::isfinite(norm(values)));
      }
      balance.expect_balance();
      EXPECT_EQ(rig.sharer.stats(stream).codec.skipped_steps, skipped);
    }
  });
}

TEST_P(Transactions, WithoutRollbackTheOtherBucketsAreUnharmed) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport, {.rollback = false})) {
      SCOPED_TRACE(way_of(options));
      SharerRig spoiled(transport, stream, model(ranks()), options);
      SharerRig sound(transport, stream, model(ranks()), options);
      spoiled.group(three_buckets());
      sound.group(three_buckets());
      Gradients source(Pattern::gaussian, *transport);
      // A first residual is far above the one before it, as after a blow-up.
      for (int step = 0; step < 2; ++step) {
        Floats values = source.next(sound.size());
        const Floats expected = sound.result_of(values);
        if (step == 0) spoiled.part(values, 4)[0] = NAN;
        spoiled.average(values);
        EXPECT_TRUE(same_bits(spoiled.own_part(values, 0), sound.own_part(expected, 0))) << "step " << step;
      }
    }
  });
}

TEST_P(Transactions, RollbackLeavesNoTraceOfAStepThatIsNotFinite) {
  on_ranks([](Peer transport, Stream stream) {
    // Decay drops something in every step, and that must be taken back too.
    for (SharerOptions options : each_exchange(*transport, {.decay = 0.875, .track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig troubled(transport, stream, model(ranks()), options);
      options.rollback = false;
      SharerRig calm(transport, stream, model(ranks()), options);
      Gradients source(Pattern::gaussian, *transport);
      calm.group(three_buckets());
      troubled.group(three_buckets());
      // The very first step is spoiled, and now and then two in a row.
      int count = 0;
      for (const Accident& accident : accidents(*transport)) {
        Floats spoiled = source.next(calm.size(), 1e4F);
        if (transport->rank() == accident.rank)
          troubled.part(spoiled, accident.tensor)[accident.element] = accident.value;
        troubled.average(spoiled);
        const std::span<const float> own = troubled.own_part(spoiled, accident.tensor);
        EXPECT_EQ(count_nan(own), own.size());
        expect_same_state(troubled, calm);
        if (++count % 4 == 2) continue;

        const Floats values = source.next(calm.size());
        EXPECT_TRUE(same_bits(troubled.result_of(values), calm.result_of(values)))
            << "after accident " << count;
      }
      expect_same_state(troubled, calm);
    }
  });
}

TEST_P(Transactions, AFiniteStepCanBeRolledBackAndThenHasNothingToGiveBack) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options :
         each_exchange(*transport, {.rollback = true, .track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig undone(transport, stream, model(ranks()), options);
      SharerRig straight(transport, stream, model(ranks()), options);
      EXPECT_THAT([&] { undone.sharer.roll_back(stream); },
                  fails_with(ErrorCode::invalid_argument, "no step"));
      Gradients source(Pattern::gaussian, *transport);
      for (int step = 0; step < 3; ++step) {
        static_cast<void>(undone.result_of(source.next(undone.size(), 50)));
        undone.sharer.roll_back(stream);
        if (options.exchange != Exchange::reduce_scatter)
          undone.sharer.give_back("weight", undone.views[2], stream);
        const Floats values = source.next(undone.size());
        EXPECT_TRUE(same_bits(undone.result_of(values), straight.result_of(values))) << "step " << step;
      }
      expect_same_state(undone, straight);
    }
  });
}

TEST_P(Transactions, ResultsThatAreGivenBackArriveLater) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport, {.track_dropped = true})) {
      if (options.exchange == Exchange::reduce_scatter) continue;
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, model(ranks()), options);
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      for (int step = 0; step < 6; ++step) {
        Floats values = source.next(rig.size());
        balance.offer(values);
        rig.average(values);
        for (std::size_t tensor = 0; step % 3 != 2 && tensor < rig.tensors.size(); ++tensor) {
          rig.sharer.give_back(rig.tensors[tensor].name, rig.views[tensor], stream);
          std::ranges::fill(rig.part(values, tensor), 0.0F);
        }
        balance.receive(values);
      }
      balance.expect_balance();
      Floats owed = rig.residuals();
      EXPECT_THAT(rig.part(owed, 4), testing::Each(0.0F));
    }
  });
}

TEST_P(Transactions, RollbackSparesTensorsThatAStepLeavesOut) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport, {.track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig calm(transport, stream, model(ranks()), options);
      SharerRig troubled(transport, stream, model(ranks()), options);
      Gradients source(Pattern::gaussian, *transport);
      for (const Grouping& grouping : {Grouping{}, Grouping{{2}}, Grouping{{0, 4}}, Grouping{}}) {
        calm.group(grouping);
        troubled.group(grouping);
        Floats spoiled = source.next(calm.size(), 100);
        if (transport->rank() == ranks() - 1) spoiled[0] = troubled.part(spoiled, 2)[0] = NAN;
        troubled.average(spoiled);
        const Floats values = source.next(calm.size());
        EXPECT_TRUE(same_bits(troubled.result_of(values), calm.result_of(values)));
        expect_same_state(troubled, calm);
      }
    }
  });
}

Floats times(Floats values, float factor) {
  for (float& value : values) value *= factor;
  return values;
}

TEST_P(Transactions, ALossScaleThatGrowsAndShrinksChangesNoBit) {
  on_ranks([](Peer transport, Stream stream) {
    const Floats scales{0x1p16, 0x1p15, 0x1p24, 0x1p23, 1, 0x1p-6};
    const Buffer schedule = upload(scales, device());
    const Buffer scale = Buffer::zeros(device(), DType::float32, 1);
    for (const SharerOptions& base : {SharerOptions{.decay = 0.875, .track_dropped = true},
                                      SharerOptions{.step_size = 3, .track_dropped = true}}) {
      for (SharerOptions options : each_exchange(*transport, base)) {
        SCOPED_TRACE(way_of(options));
        if (options.step_size && !has_quick_steps(*transport)) continue;
        SharerRig plain(transport, stream, model(ranks()), options);
        options.loss_scale = scale.view();
        SharerRig scaled(transport, stream, model(ranks()), options);
        Gradients source(Pattern::heavy_tailed, *transport);
        for (std::int64_t step = 0; step < schedule.size(); ++step) {
          if (step == 4) {
            plain.group(three_buckets());
            scaled.group(three_buckets());
          }
          copy(schedule.view().slice(step, 1), scale.view(), stream);
          const Floats values = source.next(plain.size());
          Floats result = times(values, scales[step]);
          // As with a real scaler, an overflow comes before each halving.
          const bool overflows = step == 0 || step == 2;
          if (overflows && transport->rank() == step % ranks()) result[7] = INFINITY;
          scaled.average(result);
          if (!overflows) {
            EXPECT_TRUE(same_bits(result, times(plain.result_of(values), scales[step]))) << "step " << step;
          }
          expect_same_state(scaled, plain);
        }
      }
    }
  });
}

TEST_P(Transactions, TheLawHoldsWithoutTheLossScaleWhateverItsValue) {
  on_ranks([](Peer transport, Stream stream) {
    const Floats scales{1000, 3, 0.07F};
    const Buffer scale = Buffer::zeros(device(), DType::float32, 1);
    for (const SharerOptions& options :
         each_exchange(*transport, {.loss_scale = scale.view(), .track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, model(ranks()), options);
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      for (const float& factor : scales) {
        copy(view_of(&factor, 1, Device::cpu()), scale.view(), stream);
        const Floats values = source.next(rig.size());
        balance.offer(values);
        balance.receive(times(rig.result_of(times(values, factor)), 1 / factor));
      }
      balance.expect_balance();
    }
  });
}

TEST_P(Transactions, ALossScaleThatIsOfNoUseSpoilsOnlyItsStep) {
  on_ranks([](Peer transport, Stream stream) {
    const Floats scales{0, -2, INFINITY, NAN, 1};
    const Buffer scale = Buffer::zeros(device(), DType::float32, 1);
    const std::vector<TensorSpec> tensors{{"weight", 5000}, {"bias", 3}};
    for (SharerOptions options : each_exchange(*transport, {.track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig plain(transport, stream, tensors, options);
      options.loss_scale = scale.view();
      SharerRig scaled(transport, stream, tensors, options);
      const Floats values = Gradients(Pattern::gaussian, *transport).next(plain.size());
      Floats result;
      for (const float& factor : scales) {
        copy(view_of(transport->rank() == ranks() - 1 ? &factor : &scales.back(), 1, Device::cpu()),
             scale.view(), stream);
        result = scaled.result_of(values);
        EXPECT_EQ(count_nan(result),
                  factor == 1 ? 0 : scaled.own_part(result, 0).size() + scaled.own_part(result, 1).size())
            << factor;
      }
      EXPECT_TRUE(same_bits(result, plain.result_of(values)));
      expect_same_state(scaled, plain);
    }
  });
}

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(Transactions);

/// Each rank's results, residuals and dropped values from a run that uses every feature, end to end. A
/// `scaled` run is shaped, and the other has the options that rule shaping out.
std::vector<Floats> trace_on(Device device, int ranks, bool scaled) {
  std::vector<Floats> traces(ranks);
  run_threads(in_process_transports(ranks, {device, test_timeout}), [&](Peer transport, Stream stream) {
    Floats& trace = traces[transport->rank()];
    const auto record = [&](const Floats& values) {
      trace.insert(trace.end(), values.begin(), values.end());
    };
    const Buffer scale = upload(Floats{1000}, device);
    std::vector<TensorSpec> tensors = model(ranks);
    tensors[2].dtype = scaled ? DType::float16 : DType::bfloat16;
    // More than one kernel's arguments can describe. Two ranks get few, since racecheck is slow on each
    // block.
    for (int index = 0; index < (ranks > 2 ? 500 : 2); ++index)
      tensors.push_back({"bias " + std::to_string(index), index % 7});
    tensors.push_back({"wide", 9 * 4200, DType::bfloat16, {9, 4200}});
    tensors.push_back({"square", 130 * 200, DType::float32, {130, 200}});
    for (SharerOptions options : each_exchange(
             *transport,
             {.guard = !scaled, .decay = scaled ? 1 : 0.9, .rollback = scaled, .track_dropped = true})) {
      if (scaled) options.loss_scale = scale.view();
      options.pack_residuals = ranks == 2 || ranks % 3 == 0;
      SharerRig rig(transport, stream, tensors, options);
      Gradients source(Pattern::uneven_rows, *transport);
      for (int step = 0; step < 7; ++step) {
        if (step == 2) rig.group({{4, 1, tensors.size() - 1}, {3, 0}, {2, tensors.size() - 2}});
        // The fall in scale wakes the guard.
        Floats values = source.next(rig.size(), step < 2 ? 1 : 1e-4F);
        // Half of the last matrix's quiet rows have a burst for two steps.
        const int quiet_rows = step == 4 || step == 5 ? 30 : 60;
        for (float& value : rig.part(values, tensors.size() - 1).first(quiet_rows * 200L)) value *= 1e-6F;
        if (step == 3 && transport->rank() == 1) values[40'000] = INFINITY;
        record(rig.result_of(values));
        if (scaled) rig.sharer.applied(std::array{1.0F, 0.3F, -1.0F, 1.0F, 0.0F, 1.7F, 1.0F}[step], stream);
      }
      rig.sharer.synchronize(stream);
      record(rig.residuals());
      record(rig.dropped());
    }
  });
  return traces;
}

class BackEnds : public testing::TestWithParam<int> {};

TEST_P(BackEnds, GiveTheSameBits) {
  if (cuda_info().gpus.empty()) GTEST_SKIP() << cuda_info().why_unavailable;
  for (const bool scaled : {false, true}) {
    const std::vector<Floats> on_cpu = trace_on(Device::cpu(), GetParam(), scaled);
    const std::vector<Floats> on_gpu = trace_on(Device::cuda(), GetParam(), scaled);
    for (int rank = 0; rank < GetParam(); ++rank) {
      EXPECT_TRUE(same_bits(on_cpu[rank], on_gpu[rank])) << "rank " << rank << ", scaled " << scaled;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(With, BackEnds, testing::Values(2, 3, 5, 6, 8),
                         [](const auto& ranks) { return "cpu_and_cuda_" + std::to_string(ranks.param); });

}  // namespace
}  // namespace gradwire::test
