// set_bits, dense tensors, and auto_bits.

#include "share/balance.hpp"
#include "share/counting_transport.hpp"

namespace gradwire::test {
namespace {

using Names = std::vector<std::string>;

/// With so much slack the most bits always win, whatever the timings.
constexpr SharerOptions generous_auto{.bits = auto_bits, .slack = 1e9};

std::vector<TensorSpec> small_model() {
  return {{"table", 70'001}, {"none", 0}, {"weight", 160 * 130, DType::float32, {160, 130}}, {"bias", 13}};
}

/// Each exchange that has a budget.
std::vector<SharerOptions> each_rounding_exchange(const Transport& transport, const SharerOptions& options) {
  std::vector<SharerOptions> all = each_exchange(transport, options);
  std::erase_if(all, [](const SharerOptions& each) { return each.exchange == Exchange::dense; });
  return all;
}

/// The first of them, which is gather or two_level.
SharerOptions one_exchange(const Transport& transport, const SharerOptions& options = {}) {
  return each_exchange(transport, options).front();
}

Resumed copy_state(SharerRig& from, SharerRig& to) {
  const std::vector<std::byte> state = from.sharer.state(from.stream());
  return to.sharer.restore(std::array{std::span(state)}, to.stream());
}

using Budgets = RanksTest;

TEST_P(Budgets, ChangeTheTrafficAndLoseNothing) {
  on_ranks([](Peer transport, Stream stream) {
    const auto counter = std::make_shared<CountingTransport>(transport);
    // The statistics leave out what reviews send, so there are none.
    for (const SharerOptions& options :
         each_rounding_exchange(*transport, {.track_dropped = true, .rebalance = false})) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(counter, stream, small_model(), options);
      rig.group({{3, 0}, {2, 1}});
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      const auto bytes_of_a_step = [&] {
        const SharerStats before = rig.sharer.stats(stream);
        counter->reset();
        Floats values = source.next(rig.size());
        balance.average(values);
        const SharerStats after = rig.sharer.stats(stream);
        const auto sent = static_cast<double>(after.bytes_sent - before.bytes_sent);
        EXPECT_NEAR(sent + static_cast<double>(after.in_node_bytes - before.in_node_bytes), counter->sent, 3);
        return std::ranges::max(comm::gather_records(*transport, sent));
      };
      const double at_one_bit = bytes_of_a_step();
      const auto change = [&](double bits, const Names& names = {}) {
        const Floats residuals = rig.residuals();
        counter->reset();
        names.empty() ? rig.sharer.set_bits(bits, stream) : rig.sharer.set_bits(bits, names, stream);
        EXPECT_LE(counter->sent, 2000.0 * (ranks() - 1));
        EXPECT_TRUE(same_bits(rig.residuals(), residuals));
        const double bytes = bytes_of_a_step();
        // The second bucket has headers of its own.
        EXPECT_NEAR(bytes, rig.sharer.route().bytes_sent, (0.05 * bytes) + (100 * ranks()));
        return bytes;
      };
      EXPECT_NEAR(change(4), 4 * at_one_bit, at_one_bit);
      EXPECT_LE(change(0.5), 0.8 * at_one_bit);  // Small shards keep their least size.
      change(8, {"weight"});
      EXPECT_EQ(rig.sharer.budget().tensors[2], 8);
      if (options.exchange != Exchange::reduce_scatter) {
        change(dense_bits, {"table"});
        Floats residuals = rig.residuals();
        EXPECT_EQ(norm(rig.part(residuals, 0)), 0);
        EXPECT_GT(norm(rig.part(residuals, 2)), 0);
        change(dense_bits);
        EXPECT_EQ(norm(rig.residuals()), 0);
      }
      EXPECT_EQ(change(1), at_one_bit);
      balance.expect_balance();
    }
  });
}

TEST_P(Budgets, ThatAreSetAndTakenBackChangeNoBit) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig steady(transport, stream, small_model(), one_exchange(*transport));
    SharerRig changed(transport, stream, small_model(), one_exchange(*transport));
    Gradients source(Pattern::uneven_rows, *transport);
    for (int step = 0; step < 3; ++step) {
      const Floats values = source.next(steady.size());
      EXPECT_TRUE(same_bits(changed.result_of(values), steady.result_of(values)));
      for (const double bits : {8.0, dense_bits, 1.0}) changed.sharer.set_bits(bits, stream);
    }
  });
}

TEST_P(Budgets, DenseStepsKeepTheScalesAndDirections) {
  on_ranks([](Peer transport, Stream stream) {
    // One element in three is loud, so the columns have unlike scales. The matrix has rank 1.
    Floats values(128 * 129);
    for (int index = 0; index < std::ssize(values); ++index) {
      const int row = index / 129;
      values[index] = std::sin(static_cast<float>(row)) * std::cos(static_cast<float>(index % 129)) *
                      (index % 3 == 0 ? 30.0F : 1.0F);
    }
    SharerRig rig(transport, stream, {{"weight", 128 * 129, DType::float32, {128, 129}}},
                  one_exchange(*transport, {.bits = 2}));
    const auto error = [&] { return distance(rig.result_of(values), values) / norm(values); };
    const double untaught = error();
    for (int step = 0; step < 7; ++step) error();
    rig.sharer.set_bits(dense_bits, stream);
    for (int step = 0; step < 6; ++step) error();
    rig.sharer.set_bits(2, stream);
    EXPECT_LT(error(), untaught / 3);
  });
}

TEST_P(Budgets, DenseGradientsTravelInTheirOwnTypeAndGiveThePlainMean) {
  on_ranks([](Peer transport, Stream stream) {
    const auto counter = std::make_shared<CountingTransport>(transport);
    SharerRig rig(counter, stream,
                  {{"a", 9001, DType::bfloat16},
                   {"b", 5000},
                   {"c", 7001, DType::float16},
                   {"d", 33, DType::bfloat16},
                   {"e", 7}},
                  one_exchange(*transport, {.bits = dense_bits}));
    Floats values(rig.size());
    Floats mean(rig.size());
    for (int index = 0; index < rig.size(); ++index) {
      values[index] = static_cast<float>(ranks() * ((index % 5) + transport->rank()));
      const int sum = (ranks() * (index % 5)) + (ranks() * (ranks() - 1) / 2);
      mean[index] = static_cast<float>(sum);
    }
    counter->reset();
    EXPECT_LE(distance(rig.result_of(values), mean), 1e-6 * norm(mean));
    const double bytes = (2 * (9001 + 7001 + 33)) + (4 * 5007);
    EXPECT_NEAR(counter->sent, (ranks() - 1) * ((2 * bytes / ranks()) + 4), 1e-6);
    EXPECT_EQ(rig.sharer.route().exchange, Exchange::dense);
  });
}

TEST_P(Budgets, ADenseSumThatOverflowsFloat16IsNotFiniteAsAWhole) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig rig(transport, stream, {{"w", 2000, DType::float16}},
                  one_exchange(*transport, {.bits = dense_bits}));
    Floats values(rig.size(), 1);
    values[7] = 65504;
    // Some transports' sums stop at the largest value, and others give inf.
    const Floats result = rig.result_of(values);
    EXPECT_TRUE(count_nan(result) == result.size() || distance(result, values) < 100);
  });
}

TEST_P(Budgets, NaNSpreadsBetweenDenseAndRoundedTensorsAndLeavesNoTrace) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig rig(transport, stream, small_model(), one_exchange(*transport));
    Gradients source(Pattern::gaussian, *transport);
    static_cast<void>(rig.result_of(source.next(rig.size())));
    rig.sharer.set_bits(dense_bits, Names{"weight"}, stream);
    const Floats residuals = rig.residuals();
    for (const std::size_t spoiled : {0, 2}) {
      Floats values = source.next(rig.size());
      if (transport->rank() == ranks() - 1) rig.part(values, spoiled)[5] = INFINITY;
      EXPECT_EQ(count_nan(rig.result_of(values)), values.size());
      EXPECT_TRUE(same_bits(rig.residuals(), residuals));
    }
  });
}

TEST_P(Budgets, ResidualsThatRestStillTakeResultsBackAndUndoSteps) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig rig(transport, stream, small_model(), one_exchange(*transport, {.track_dropped = true}));
    Balance balance(*transport, rig);
    Gradients source(Pattern::gaussian, *transport);
    const auto step = [&](bool is_used) {
      Floats values = source.next(rig.size());
      is_used ? balance.average(values) : rig.average(values);
      if (!is_used) rig.sharer.roll_back(stream);
    };
    step(true);
    rig.sharer.set_bits(dense_bits, stream);
    // No step that drains is kept, so the residuals rest with all that they held.
    for (const bool is_used : {false, false, false, false, true, false}) step(is_used);
    EXPECT_TRUE(rig.sharer.budget().resting);
    balance.expect_balance();

    Floats values = source.next(rig.size());
    balance.offer(values);
    rig.average(values);
    for (const std::size_t tensor : {2, 3}) balance.receive(values, tensor);
    rig.sharer.give_back("table", rig.views[0], stream);
    EXPECT_FALSE(rig.sharer.budget().resting);
    for (const bool is_used : {false, true, true, true, true, false}) step(is_used);
    EXPECT_EQ(norm(rig.residuals()), 0);
    rig.sharer.set_bits(1, stream);
    for (const bool is_used : {false, true}) step(is_used);
    balance.expect_balance();
  });
}

TEST_P(Budgets, ComeBackFromACheckpointOfAJobThatBeganAlike) {
  on_ranks([](Peer transport, Stream stream) {
    const SharerOptions options = one_exchange(*transport);
    SharerRig rig(transport, stream, small_model(), options);
    Gradients source(Pattern::gaussian, *transport);
    rig.sharer.set_bits(2, stream);
    rig.sharer.set_bits(dense_bits, Names{"table"}, stream);
    static_cast<void>(rig.result_of(source.next(rig.size())));
    SharerRig resumed(transport, stream, small_model(), options);
    resumed.group({{0, 1}, {2, 3}});
    EXPECT_TRUE(copy_state(rig, resumed).exact);
    const Floats values = source.next(rig.size());
    Floats expected = rig.result_of(values);
    Floats found = resumed.result_of(values);
    EXPECT_TRUE(same_bits(rig.part(found, 2), rig.part(expected, 2)));
    EXPECT_EQ(resumed.sharer.budget().tensors, rig.sharer.budget().tensors);

    SharerRig rearranged(transport, stream, small_model(), {.exchange = Exchange::sharded});
    EXPECT_FALSE(copy_state(rig, rearranged).exact);
    EXPECT_EQ(rearranged.sharer.budget().bits, 2);
    EXPECT_EQ(rearranged.sharer.budget().tensors[0], dense_bits);
    SharerRig other(transport, stream, small_model(), one_exchange(*transport, {.bits = 4}));
    copy_state(rig, other);
    EXPECT_THAT(other.sharer.budget().tensors, testing::Each(testing::Le(4)));
  });
}

TEST_P(Budgets, AreChosenAlikeOnAllRanksAndKeptByACheckpointUnlessANumberPinsThem) {
  on_ranks([](Peer transport, Stream stream) {
    for (SharerOptions options : each_rounding_exchange(*transport, generous_auto)) {
      SCOPED_TRACE(way_of(options));
      // Here the timings decide, and all ranks must still choose alike.
      if (options.exchange == Exchange::sharded) options.slack = SharerOptions{}.slack;
      options.track_dropped = true;
      SharerRig rig(transport, stream, small_model(), options);
      rig.group({{3, 0}, {2, 1}});
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      for (int step = 0; step < 40 && rig.sharer.budget().measuring; ++step) {
        Floats values = source.next(rig.size());
        balance.average(values);
      }
      balance.expect_balance();
      const Budget chosen = rig.sharer.budget();
      EXPECT_THAT(chosen.reason, testing::HasSubstr("the most that costs no time"));
      EXPECT_TRUE(same_on_all_ranks(*transport, std::vector(chosen.reason.begin(), chosen.reason.end())));
      if (options.exchange != Exchange::sharded) {
        EXPECT_EQ(chosen.bits, options.exchange == Exchange::reduce_scatter ? 8 : dense_bits);
      }

      SharerRig resumed(transport, stream, small_model(), options);
      resumed.group({{3, 0}, {2, 1}});
      EXPECT_TRUE(copy_state(rig, resumed).exact);
      EXPECT_FALSE(resumed.sharer.budget().measuring);
      const Floats values = source.next(rig.size());
      EXPECT_TRUE(same_bits(resumed.result_of(values), rig.result_of(values)));
      options.bits = 1;
      SharerRig pinned(transport, stream, small_model(), options);
      copy_state(rig, pinned);
      resumed.sharer.set_bits(1, stream);
      for (const SharerRig* each : {&pinned, &resumed}) {
        EXPECT_EQ(each->sharer.budget().bits, 1);
        EXPECT_FALSE(each->sharer.budget().automatic);
      }
    }
  });
}

TEST_P(Budgets, OfTheShardsOfAModelAreChosenAlike) {
  on_ranks([](Peer shards, Stream stream) {
    SharerOptions options{.bits = auto_bits, .exchange = Exchange::gather};
    const auto alone = in_process_transports(1, {.device = shards->device()}).front();
    SharerRig rig(alone, stream, {{"shard", 9000 + (20'000 * shards->rank())}}, options);
    rig.sharer.choose_with(shards);
    Gradients source(Pattern::gaussian, *shards);
    for (int step = 0; step < 40; ++step) static_cast<void>(rig.result_of(source.next(rig.size())));
    // The reason holds the timings, which would differ if each Sharer went by its own.
    const std::string reason = rig.sharer.budget().reason;
    EXPECT_THAT(reason, testing::HasSubstr("the most that costs no time"));
    EXPECT_TRUE(same_on_all_ranks(*shards, std::vector(reason.begin(), reason.end())));

    if (ranks() == 1) return;
    options.slack *= 1 + shards->rank();
    EXPECT_THAT([&] { Sharer(alone, small_model(), options).choose_with(shards); },
                fails_with(ErrorCode::mismatch, "slack"));
  });
}

TEST_P(Budgets, ThatAreBadOrUnequalAreRefusedOnEveryRank) {
  on_ranks([](Peer transport, Stream stream) {
    const bool odd = transport->rank() == ranks() - 1;
    const auto refused = [](const char* cause) { return fails_with(ErrorCode::invalid_argument, cause); };
    Sharer sharer(transport, small_model(), {.exchange = Exchange::reduce_scatter});
    const Budget before = sharer.budget();
    EXPECT_THAT([&] { sharer.set_bits(odd ? NAN : 2, stream); }, refused("bits must be from 0.02 to 8"));
    EXPECT_THAT([&] { sharer.set_bits(2, Names{odd ? "gain" : "bias"}, stream); },
                refused("no tensor \"gain\""));
    EXPECT_THAT([&] { sharer.set_bits(2, Names{}, stream); }, refused("empty"));
    EXPECT_THAT([&] { sharer.set_bits(auto_bits, Names{"bias"}, stream); }, refused("only for all tensors"));
    EXPECT_THAT([&] { sharer.set_bits(dense_bits, stream); }, refused("reduce-scatter"));
    if (ranks() > 1) {
      EXPECT_THAT([&] { sharer.set_bits(odd ? auto_bits : 2, stream); },
                  fails_with(ErrorCode::mismatch, "auto"));
      EXPECT_THAT([&] { sharer.set_bits(2, Names{odd ? "table" : "bias"}, stream); },
                  fails_with(ErrorCode::mismatch, "tensors"));
    }
    EXPECT_EQ(sharer.budget().tensors, before.tensors);

    const auto make = [&](const SharerOptions& options) {
      return [&transport, options] { return Sharer(transport, small_model(), options); };
    };
    EXPECT_THAT(make({.bits = auto_bits, .step_size = 1}), refused("step_size"));
    EXPECT_THAT(make({.bits = auto_bits, .decay = 0.9}), refused("decay"));
    EXPECT_THAT(make({.bits = auto_bits, .least_bits = 9}), refused("least_bits"));
    EXPECT_THAT(make({.bits = auto_bits, .slack = -1}), refused("slack"));
    EXPECT_THAT([&] { Sharer(transport, small_model(), nd4j_way).set_bits(1, stream); }, refused("nd4j"));
  });
}

INSTANTIATE_TEST_SUITE_P(On, Budgets, testing::ValuesIn(setups_of({1, 3, 4})),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace gradwire::test
