// Bits move between tensors, and the traffic stays within the budget.

#include "share/balance.hpp"
#include "share/budget/needs.hpp"
#include "share/counting_transport.hpp"

namespace gradwire::test {
namespace {

constexpr int rows = 2500;
constexpr int width = 64;

std::vector<TensorSpec> table_and_weight() {
  return {{"table", rows * width, DType::float32, {rows, width}},
          {"weight", 256 * 192, DType::float32, {256, 192}}};
}

/// The table has a gradient in the first of every `period` rows.
Floats gradients_of(const SharerRig& rig, Gradients& source, int period = 700) {
  Floats values = source.next(rig.size());
  for (int row = 0; row < rows; ++row) {
    if (row % period != 0) std::fill_n(values.begin() + (std::ptrdiff_t{row} * width), width, 0.0F);
  }
  return values;
}

using Rebalancing = RanksTest;

TEST_P(Rebalancing, GivesTheRoomOfASparseTableToTheOthersAndTakesItBack) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport, {.track_dropped = true})) {
      if (options.exchange == Exchange::dense || options.exchange == Exchange::reduce_scatter) continue;
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, table_and_weight(), options);
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      struct Step {
        double bytes;
        double weight_error;
      };
      const auto run = [&](int steps, int period) {
        Floats given;
        Floats values;
        std::int64_t before = 0;
        for (int step = 0; step < steps; ++step) {
          values = given = gradients_of(rig, source, period);
          before = rig.sharer.stats(stream).bytes_sent;
          balance.average(values);
        }
        const std::int64_t bytes = rig.sharer.stats(stream).bytes_sent - before;
        const Floats mean = mean_over_ranks(*transport, given, stream);
        return Step{static_cast<double>(std::ranges::max(comm::gather_records(*transport, bytes))),
                    distance(rig.part(values, 1), rig.part(mean, 1))};
      };
      const Step even = run(1, 700);
      const Step moved = run(4, 700);
      EXPECT_LE(moved.bytes, even.bytes);
      EXPECT_EQ(moved.bytes, rig.sharer.route().bytes_sent);
      EXPECT_LT(moved.weight_error, 0.8 * even.weight_error);
      EXPECT_TRUE(same_on_all_ranks(*transport, rig.sharer.budget().tensors));
      EXPECT_EQ(run(4, 1).bytes, even.bytes);
      EXPECT_THAT(rig.sharer.budget().tensors, testing::Each(1));
      balance.expect_balance();
    }
  });
}

TEST_P(Rebalancing, DependsNeitherOnBucketsNorOnAResumeNorOnStepsThatWereUndone) {
  on_ranks([](Peer transport, Stream stream) {
    const SharerOptions options{.exchange = Exchange::sharded, .threads = 1};
    SharerRig plain(transport, stream, table_and_weight(), options);
    std::optional<SharerRig> other(std::in_place, transport, stream, table_and_weight(), options);
    Gradients source(Pattern::gaussian, *transport);
    for (int step = 0; step < 10; ++step) {
      const Floats values = gradients_of(plain, source);
      if (step == 0 || step == 1 || step == 8) {
        static_cast<void>(other->result_of(source.next(plain.size())));
        other->sharer.applied(0.0F, stream);
      }
      if (step == 1 || step == 7 || step == 8) {
        const std::vector<std::byte> state = other->sharer.state(stream);
        other.emplace(transport, stream, table_and_weight(), options);
        other->group({{1}, {0}});
        EXPECT_TRUE(other->sharer.restore(std::array{std::span(state)}, stream).exact);
      }
      EXPECT_TRUE(same_bits(other->result_of(values), plain.result_of(values))) << "step " << step;
    }
    EXPECT_LT(plain.sharer.budget().tensors[0], 0.5);
  });
}

TEST_P(Rebalancing, DoesNotJudgeANewBudgetByTheFillOfTheOld) {
  on_ranks([](Peer transport, Stream stream) {
    // In the second case the table has its own bits at first, so no review is held.
    for (const bool is_named : {false, true}) {
      SharerRig rig(transport, stream, table_and_weight(), {.exchange = Exchange::gather, .threads = 1});
      if (is_named) rig.sharer.set_bits(1, std::array<std::string, 1>{"table"}, stream);
      Gradients source(Pattern::gaussian, *transport);
      static_cast<void>(rig.result_of(gradients_of(rig, source, 4)));
      rig.sharer.set_bits(8, stream);
      static_cast<void>(rig.result_of(gradients_of(rig, source, 4)));
      EXPECT_THAT(rig.sharer.budget().tensors, testing::Each(8));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(On, Rebalancing, testing::ValuesIn(setups_of({3, 4})),
                         testing::PrintToStringParamName());

TEST(Needs, FollowOnlySparseGradientsAndNotEverySmallChange) {
  using budget::next_need;
  EXPECT_EQ(next_need(0, 1, {.fill = 0.25F, .density = 0.01F}), 0.5);
  EXPECT_EQ(next_need(0, 2, {.fill = 0.01F, .density = 0.01F}), 0.5);
  EXPECT_EQ(next_need(0.5, 0.5, {.fill = 0.4F, .density = 0.01F}), 0.5);
  EXPECT_EQ(next_need(0.5, 0.5, {.fill = 0.75F, .density = 0.01F}), 0.75);
  EXPECT_EQ(next_need(0.5, 0.5, {.fill = 0.9F, .density = 0.01F}), 0);
  EXPECT_EQ(next_need(0, 1, {.fill = 0.1F, .density = 0.9F}), 0);
  EXPECT_EQ(next_need(0, 1, {}), 0);
  EXPECT_EQ(next_need(0.5, 0.5, {}), 0.5);
}

double bits_sent(const std::vector<TensorSpec>& tensors, int ranks, const SharerOptions& options) {
  std::vector<int> nodes(ranks);
  std::iota(nodes.begin(), nodes.end(), 0);
  double elements = 0;
  for (const TensorSpec& tensor : tensors) elements += static_cast<double>(tensor.elements);
  return 8 * static_cast<double>(plan_route(tensors, nodes, options).bytes_sent) / elements;
}

TEST(SmallTensors, ArePaidForByLargeOnes) {
  std::vector<TensorSpec> tensors{{"large", 1 << 20, DType::float32, {1024, 1024}}};
  for (int index = 0; index < 8; ++index) {
    tensors.push_back({"matrix" + std::to_string(index), 72 * 72, DType::float32, {72, 72}});
    tensors.push_back({"bias" + std::to_string(index), 256});
  }
  EXPECT_GT(bits_sent(tensors, 2, {.rebalance = false}), 1.1);
  EXPECT_THAT(bits_sent(tensors, 2, {}), testing::AllOf(testing::Ge(0.99), testing::Le(1)));
}

TEST(ManyRanks, SendLittleMoreOfASmallModelThanFewDo) {
  EXPECT_LE(bits_sent({{"weight", 262'144}}, 256, {}), 3.5);
}

TEST(ManyRanks, RelayTheSumsOfFewOwners) {
  constexpr int ranks = 12;
  run_threads(in_process_transports(ranks, {Device::cpu(), test_timeout}), [](Peer transport, Stream stream) {
    const auto counter = std::make_shared<CountingTransport>(transport);
    SharerRig rig(counter, stream, {{"weight", 4 * 4096}},
                  {.exchange = Exchange::sharded, .track_dropped = true, .threads = 1, .shaping = false});
    Balance balance(*transport, rig);
    Floats values = Gradients(Pattern::gaussian, *transport).next(rig.size());
    counter->reset();
    balance.average(values);
    const double most = std::ranges::max(comm::gather_records(*transport, counter->sent));
    EXPECT_EQ(most, rig.sharer.route().bytes_sent);
    // Each of the two owners would otherwise send its half at 1.875 bits to eleven peers.
    EXPECT_LE(8 * most / static_cast<double>(rig.size()), 4);
    balance.expect_balance();
  });
}

}  // namespace
}  // namespace gradwire::test
