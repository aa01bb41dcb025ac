// Routes and their bytes, against what a transport counts.

#include "core/fail.hpp"
#include "share/balance.hpp"
#include "share/counting_transport.hpp"

namespace gradwire::test {
namespace {

/// The parameters of a GPT-2 of this size.
std::vector<TensorSpec> gpt2(std::int64_t width, int layers, std::int64_t tokens, std::int64_t positions) {
  std::vector<TensorSpec> tensors{{"wte.weight", tokens * width}, {"wpe.weight", positions * width}};
  const auto add = [&](const std::string& name, std::int64_t inputs, std::int64_t outputs) {
    tensors.push_back({name + ".weight", inputs * outputs});
    tensors.push_back({name + ".bias", outputs});
  };
  for (int layer = 0; layer < layers; ++layer) {
    const std::string block = concat("h.", layer, ".");
    add(block + "ln_1", 1, width);
    add(block + "attn.c_attn", width, 3 * width);
    add(block + "attn.c_proj", width, width);
    add(block + "ln_2", 1, width);
    add(block + "mlp.c_fc", width, 4 * width);
    add(block + "mlp.c_proj", 4 * width, width);
  }
  add("ln_f", 1, width);
  return tensors;
}

double elements_in(const std::vector<TensorSpec>& tensors) {
  double elements = 0;
  for (const TensorSpec& tensor : tensors) elements += static_cast<double>(tensor.elements);
  return elements;
}

std::vector<int> nodes_of(int ranks, int per_node) {
  std::vector<int> nodes(ranks);
  for (int rank = 0; rank < ranks; ++rank) nodes[rank] = rank / per_node;
  return nodes;
}

TEST(Routes, ShardedSendsAtMostThreeBitsAnElementOfGpt2) {
  const std::vector<TensorSpec> tensors = gpt2(768, 12, 50'257, 1024);
  ASSERT_EQ(elements_in(tensors), 124'439'808);
  for (int ranks = 2; ranks <= 64; ++ranks) {
    const Route route = plan_route(tensors, nodes_of(ranks, 1), {.exchange = Exchange::sharded});
    const double bits = 8.0 * route.bytes_sent / elements_in(tensors);
    EXPECT_LE(bits, 3) << ranks << " ranks";
    // One bit out and 1.875 back, and less where a rank's own shard is more than an eighth.
    EXPECT_GE(bits, 2.8 * std::min(1.0, 8.0 / 7 * (ranks - 1) / ranks)) << ranks << " ranks";
  }
}

TEST(Routes, ShardedSpreadsASmallModelOverAllRanks) {
  for (const auto& [elements, ranks] : {std::pair{1 << 17, 8}, {1 << 20, 64}, {1'600'000, 16}}) {
    const std::vector<TensorSpec> tensors{{"weight", elements}};
    const Route route = plan_route(tensors, nodes_of(ranks, 1), {.exchange = Exchange::sharded});
    EXPECT_LE(8.0 * static_cast<double>(route.bytes_sent) / elements, 3) << elements << " on " << ranks;
  }
}

TEST(Routes, AutomaticFollowsRanksNodesAndBudget) {
  const std::vector<TensorSpec> tensors = gpt2(768, 12, 50'257, 1024);
  const auto route = [&](int ranks, int per_node) {
    return plan_route(tensors, nodes_of(ranks, per_node), {});
  };
  EXPECT_EQ(route(1, 1).exchange, Exchange::dense);
  EXPECT_EQ(route(2, 1).exchange, Exchange::gather);
  EXPECT_EQ(route(8, 1).exchange, Exchange::sharded);
  EXPECT_EQ(route(8, 8).exchange, Exchange::sharded);
  EXPECT_EQ(route(16, 8).exchange, Exchange::two_level);
  EXPECT_EQ(route(16, 8).across_nodes, Exchange::gather);
  EXPECT_EQ(route(64, 8).across_nodes, Exchange::sharded);
  EXPECT_LE(8.0 * route(64, 8).bytes_sent / elements_in(tensors), 3.0 / 8);
  // Tensors this small travel as float32, and one owner would send more than a ring does.
  EXPECT_EQ(plan_route(std::vector<TensorSpec>{{"bias", 1000}}, nodes_of(8, 1), {}).exchange,
            Exchange::dense);
  EXPECT_THAT([&] { return plan_route(tensors, {}, {}); }, fails_with(ErrorCode::invalid_argument, "rank"));
}

/// What a rank sent to other nodes and inside its own.
struct Counted {
  double across = 0;
  double in_node = 0;
};

/// Collective. Runs a step, and checks the Sharer's counts against the transport's.
Counted count_step(CountingTransport& counter, SharerRig& rig, const std::vector<int>& nodes, Stream stream) {
  const SharerStats before = rig.sharer.stats(stream);
  counter.reset();
  rig.step();
  const SharerStats after = rig.sharer.stats(stream);
  Counted counted;
  for (int peer = 0; peer < counter.ranks(); ++peer) {
    const bool neighbour = nodes[peer] == nodes[counter.rank()];
    if (neighbour && rig.sharer.route().exchange == Exchange::two_level)
      counted.in_node += counter.sent_to[peer];
  }
  counted.across = counter.sent - counted.in_node;
  // A ring's share is rounded once for each bucket.
  EXPECT_NEAR(after.bytes_sent - before.bytes_sent, counted.across, 3);
  EXPECT_EQ(after.in_node_bytes - before.in_node_bytes, counted.in_node);
  return counted;
}

/// Collective. The same, and checks the route and plan_route against the rank that sends most.
double count_route(CountingTransport& counter, SharerRig& rig, const std::vector<int>& nodes,
                   const SharerOptions& options, Stream stream) {
  Counted most;
  for (const Counted& counted : comm::gather_records(counter, count_step(counter, rig, nodes, stream))) {
    most = {std::max(most.across, counted.across), std::max(most.in_node, counted.in_node)};
  }
  const Route planned = plan_route(rig.tensors, nodes, options);
  for (const Route& route : {planned, rig.sharer.route()}) {
    EXPECT_EQ(route.exchange, planned.exchange);
    EXPECT_EQ(route.across_nodes, planned.across_nodes);
    EXPECT_NEAR(route.bytes_sent, most.across, 1);
    EXPECT_EQ(route.in_node_bytes, most.in_node);
  }
  return most.across;
}

std::vector<int> usual_nodes(int ranks) {
  std::vector<int> nodes(ranks);
  for (int rank = 0; rank < ranks; ++rank) nodes[rank] = node_of(rank, ranks).value_or(rank);
  return nodes;
}

using Traffic = RanksTest;

TEST_P(Traffic, IsWhatThePlanAndTheStatisticsSay) {
  on_ranks([](Peer transport, Stream stream) {
    const auto counter = std::make_shared<CountingTransport>(transport);
    const std::vector<int> nodes = usual_nodes(ranks());
    for (const SharerOptions& options : each_exchange_and_codec(*transport)) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(counter, stream, model(ranks()), options);
      rig.put(Gradients(Pattern::gaussian, *transport).next(rig.size()));
      if (options.nd4j) {
        count_step(*counter, rig, nodes, stream);
        continue;
      }
      count_route(*counter, rig, nodes, options, stream);
      const Exchange across = ranks() == 8 ? Exchange::sharded : Exchange::gather;
      EXPECT_EQ(rig.sharer.route().exchange, options.exchange);
      EXPECT_EQ(rig.sharer.route().across_nodes, options.node ? across : options.exchange);
      EXPECT_EQ(rig.sharer.route().notice, "");
      rig.step();  // The statistics leave out what this step's review sends.
      rig.group(three_buckets());
      count_step(*counter, rig, nodes, stream);
      rig.buckets.pop_back();
      count_step(*counter, rig, nodes, stream);
    }
  });
}

TEST_P(Traffic, AutomaticPicksTheLeastAlikeOnAllRanks) {
  on_ranks([](Peer transport, Stream stream) {
    // Here the nodes are found by the hosts' names.
    const auto counter = std::make_shared<CountingTransport>(transport);
    const std::vector<int> nodes = usual_nodes(ranks());
    counter->host_name = concat("host", nodes[transport->rank()]);
    for (const auto& tensors : {model(ranks()), std::vector<TensorSpec>{{"bias", 1000}}}) {
      const auto count = [&](Exchange exchange) {
        const SharerOptions options{.exchange = exchange, .threads = 1};
        SharerRig rig(counter, stream, tensors, options);
        return std::pair(count_route(*counter, rig, nodes, options, stream), rig.sharer.route().exchange);
      };
      const auto [least, picked] = count(Exchange::automatic);
      EXPECT_TRUE(same_on_all_ranks(*transport, std::vector{picked}));
      EXPECT_TRUE(ranks() > 1 || picked == Exchange::dense);
      for (const Exchange exchange :
           {Exchange::gather, Exchange::sharded, Exchange::two_level, Exchange::dense}) {
        EXPECT_LE(least, count(exchange).first) << name_of(picked) << " against " << name_of(exchange);
      }
    }
  });
}

TEST_P(Traffic, UnequalNodesUseOneLevelAndSaySo) {
  if (ranks() < 3) GTEST_SKIP() << "unequal nodes need three ranks";
  on_ranks([](Peer transport, Stream stream) {
    for (const Exchange exchange : {Exchange::automatic, Exchange::two_level}) {
      SharerRig rig(transport, stream, model(2),
                    {.exchange = exchange,
                     .node = transport->rank() == 1 ? 1 : 0,
                     .track_dropped = true,
                     .threads = 1});
      EXPECT_THAT(rig.sharer.route().exchange, testing::AnyOf(Exchange::gather, Exchange::sharded));
      EXPECT_THAT(rig.sharer.route().notice, testing::HasSubstr("node"));
      Balance balance(*transport, rig);
      Floats values = Gradients(Pattern::gaussian, *transport).next(rig.size());
      balance.average(values);
      balance.expect_balance();
      EXPECT_EQ(rig.sharer.stats(stream).in_node_bytes, 0);
    }
  });
}

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(Traffic);

/// CTest also runs it with 16 processes.
using SmallGpt2 = RanksTest;

TEST_P(SmallGpt2, ShardedSendsAtMostThreeBitsAnElement) {
  on_ranks([](Peer transport, Stream stream) {
    const auto counter = std::make_shared<CountingTransport>(transport);
    const SharerOptions options{.exchange = Exchange::sharded, .threads = 1};
    SharerRig rig(counter, stream, gpt2(256, 1, 8191, 256), options);
    // Rank r holds r + 1 times the same values, so each rank knows the mean.
    const Floats unit = GradientSource(Pattern::gaussian, 9973, 0).next(9973);
    Floats values(rig.size());
    const auto fill = [&](float factor) {
      for (std::size_t index = 0; index < values.size(); ++index)
        values[index] = factor * unit[index % unit.size()];
    };
    fill(static_cast<float>(transport->rank() + 1));
    rig.put(values);
    const double bytes = count_route(*counter, rig, nodes_of(ranks(), ranks()), options, stream);
    EXPECT_LE(8 * bytes / elements_in(rig.tensors), 3);
    const Floats result = download(rig.buffer.view(), stream);
    EXPECT_TRUE(same_on_all_ranks(*transport, result));
    fill(static_cast<float>(ranks() + 1) / 2);
    EXPECT_LE(distance(result, values), 0.8 * norm(values));
  });
}

GRADWIRE_ON_ALL_TRANSPORTS(SmallGpt2);

}  // namespace
}  // namespace gradwire::test
