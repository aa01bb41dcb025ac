// Ranks leave and join. The ledger of each test holds the law of docs/regrouping.md against the Sharers.

#include "share/regroup_rig.hpp"

namespace gradwire::test {
namespace {

using enum Doomed::When;

auto is_report(std::int64_t steps, bool behind, bool any_behind, bool fresh, int lost) {
  return testing::FieldsAre(steps, testing::_, behind, any_behind, fresh, lost);
}

/// Five ranks also get two levels, which they have only while the victim is away.
std::vector<SharerOptions> each_way(const Transport& world) {
  std::vector<SharerOptions> ways = each_exchange(world);
  if (world.ranks() == 5) {
    ways.push_back({.exchange = Exchange::two_level, .node = world.rank() == victim ? 9 : world.rank() / 3});
  }
  if (ways.back().exchange == Exchange::two_level) {
    ways.push_back(ways.back());
    ways.back().shaping = false;
  }
  ways.push_back(ways.front());
  ways.back().pack_residuals = true;
  return ways;
}

/// Ranks have left a group that has `steps` behind it. Those that stay go on, and then the others join again.
void go_on_and_add(Job& job, std::int64_t steps, bool stays) {
  job.expect_law();
  if (stays) job.step(0.7F);
  job.expect_law();
  EXPECT_THAT(job.regroup(true), is_report(steps + 1, !stays, true, !stays, 0));
  job.step();
  job.expect_equal_results();
  job.expect_law();
}

/// All send all of a step. Ranks 0 and 4 miss its end, and rank 2 has begun the next one when it fails too.
/// Tells whether this rank has missed it.
bool split_over_a_step(Job& job, float factor) {
  const int rank = job.world.rank();
  const bool misses = rank % 4 == 0;
  job.transport->fail_after(job.collectives - (misses ? 1 : 0), misses ? after_sending : before_sending);
  if (misses) {
    job.expect_step_to_fail();
    Job::add(job.owed, job.gradient, factor);
  } else {
    job.try_step();
    job.use(factor, rank == 2 ? 1 + (job.world.ranks() / 5) : 0);
  }
  if (rank == 2) job.expect_step_to_fail();
  return misses;
}

TEST_P(Regroups, AStepThatLosesARankIsUndone) {
  on_ranks([](Peer world, Stream stream) {
    const bool stays = world->rank() != victim;
    std::vector<SharerOptions> ways = each_way(*world);
    if (!ways.front().node) ways.push_back(nd4j_way);
    for (const SharerOptions& options : ways) {
      SCOPED_TRACE(way_of(options));
      Job job(*world, stream, options);
      gather_for_a_loss(job);
      job.step();
      job.step(0.5F);
      job.rig->sharer.synchronize(stream);
      const Floats before = job.rig->residuals();
      const Regrouped found = lose_in_mid_step(job, stays);
      if (stays) {
        EXPECT_THAT(found, is_report(2, false, false, false, 1));
        EXPECT_TRUE(same_bits(job.rig->residuals(), before));
      }
      go_on_and_add(job, 2, stays);
    }
  });
}

TEST_P(Regroups, AStepThatOnlySomeHaveFinishedIsDeliveredOnce) {
  on_ranks([](Peer world, Stream stream) {
    const bool stays = world->rank() != victim;
    for (const SharerOptions& options : each_way(*world)) {
      SCOPED_TRACE(way_of(options));
      Job job(*world, stream, options);
      job.step();
      const bool missed = split_over_a_step(job, 0.5F);
      std::vector<std::size_t> never_delivered;
      if (missed && options.exchange == Exchange::reduce_scatter) {
        job.for_own_shards([&](std::size_t index) { never_delivered.push_back(index); });
      }
      if (!stays) job.restart();

      const Regrouped found = job.regroup(stays);
      if (stays) {
        EXPECT_THAT(found, is_report(2, missed, true, false, 1));
        EXPECT_EQ(found.source, 1);
      }
      const Floats imbalance = job.imbalance();
      for (const std::size_t index : never_delivered) job.owed[index] -= double{imbalance[index]} * ranks();
      go_on_and_add(job, 2, stays);
    }
  });
}

TEST_P(Regroups, PackedResidualsGiveTheSameBitsInCompactScratch) {
  on_ranks([](Peer world, Stream stream) {
    const bool stays = world->rank() != victim;
    // With track_dropped, a bucket's scratch has the layout of all residuals.
    const auto trace_of = [&](bool tracks) {
      Job job(*world, stream, each_way(*world).back(), false, tracks);
      job.step();
      split_over_a_step(job, 0.5F);
      if (!stays) job.restart();
      job.regroup(stays);
      if (stays) job.step(0.7F);
      job.regroup(true);
      job.step();
      Floats trace = job.rig->residuals();
      EXPECT_GT(norm(trace), 0);
      trace.insert(trace.end(), job.result.begin(), job.result.end());
      return trace;
    };
    const Floats compact = trace_of(false);
    EXPECT_TRUE(same_bits(compact, trace_of(true)));
  });
}

TEST_P(Regroups, AStepThatNoOneHasUsedIsUndoneWhoeverFinishedIt) {
  on_ranks([](Peer world, Stream stream) {
    // A small usual factor is taken for a loss scale, so a step that is not finite halves the residuals.
    for (const float factor : {0.0F, -1.0F, NAN}) {
      SCOPED_TRACE(factor);
      Job job(*world, stream, each_way(*world).front());
      job.step(0.01F);
      const bool misses = world->rank() == 0;
      job.transport->fail_after(job.collectives - (misses ? 1 : 0), misses ? after_sending : before_sending);
      if (misses) {
        job.expect_step_to_fail();
      } else if (std::isnan(factor)) {
        static_cast<void>(job.rig->result_of(Floats(job.rig->size(), NAN)));
      } else {
        job.try_step();
        job.rig->sharer.applied(factor, stream);
      }
      const bool goes_on = world->rank() == 2 && std::isnan(factor);
      if (goes_on) job.expect_step_to_fail();
      EXPECT_THAT(job.regroup(true), is_report(std::isnan(factor) ? 2 : 1, false, false, false, 0));
      EXPECT_EQ(job.rig->sharer.usual_factors(stream).front(), std::isnan(factor) ? 0.02F : 0.01F);
      job.expect_law();
      job.step(0.01F);
      job.expect_equal_results();
    }
  });
}

TEST_P(Regroups, OnATransportThatReportsLateOnlyConfirmedStepsCount) {
  on_ranks([](Peer world, Stream stream) {
    Job job(*world, stream, {.exchange = Exchange::gather}, true);
    job.step();
    job.transport->fail_after(job.collectives - 1, after_sending);
    job.expect_step_to_fail();
    EXPECT_THAT(job.regroup(true), is_report(1, false, false, false, 0));
    job.expect_law();

    const bool missed = split_over_a_step(job, 0.5F);
    EXPECT_THAT(job.regroup(true), is_report(2, missed, true, false, 0));
    job.expect_law();

    // Garbage leaves no residual to keep, and nor does running ahead.
    job.transport->leaves_garbage = true;
    split_over_a_step(job, 1);
    EXPECT_THAT(job.regroup(true), is_report(3, missed, true, missed, 1 + (ranks() / 5)));
    if (missed) job.transport->fail_after((2 * job.collectives) - 1, after_sending);
    job.rig->put(job.gradient);
    job.rig->step();
    job.rig->step();
    EXPECT_THAT(job.regroup(true), is_report(5, missed, true, missed, 1 + (ranks() / 5)));
    EXPECT_EQ(norm(job.rig->residuals()) == 0, missed);
    job.step();
    job.expect_equal_results();
  });
}

TEST_P(Regroups, OneThatFailsAtAnyPointCanBeRepeated) {
  on_ranks([](Peer world, Stream stream) {
    Job job(*world, stream, each_way(*world).front());
    job.step();
    split_over_a_step(job, 0.5F);
    const std::shared_ptr<Transport> inner = launcher().split(*world, true, test_timeout);
    int refusals = 0;
    for (int collectives = 0, succeeded = 0; succeeded == 0; ++collectives) {
      const bool is_first = world->rank() == 0;
      const auto doomed = std::make_shared<Doomed>(inner);
      doomed->fail_after(collectives + (is_first ? 0 : 1), is_first ? after_sending : before_sending);
      try {
        job.rig->sharer.regroup(doomed, {}, stream);
        succeeded = 1;
      } catch (const Error&) {
        try {
          job.rig->sharer.synchronize(stream);
        } catch (const Error& error) {
          refusals += std::string_view(error.what()).starts_with("the last regroup failed") ? 1 : 0;
        }
      }
      succeeded = std::ranges::max(comm::gather_records(*world, succeeded));
    }
    EXPECT_GT(refusals, 0);
    EXPECT_THAT(job.regroup(true), is_report(2, false, false, false, 0));
    job.step();
    job.expect_equal_results();
    job.expect_law();
  });
}

TEST_P(Regroups, ARankThatWasLeftOutKeepsItsResidualOnlyIfItHasMissedNothing) {
  on_ranks([](Peer world, Stream stream) {
    const bool stays = world->rank() != victim;
    Job job(*world, stream, each_way(*world).front());
    job.step();
    job.regroup(stays);
    EXPECT_THAT(job.regroup(true), is_report(1, false, false, false, 0));

    // It keeps a step that the others discard and take again, so both have taken equally many.
    job.try_step();
    if (stays) job.rig->sharer.roll_back(stream);
    job.regroup(stays);
    if (stays) job.step();
    EXPECT_THAT(job.regroup(true), is_report(2, !stays, true, !stays, 0));
    EXPECT_EQ(norm(job.rig->residuals()) == 0, !stays);

    job.step();
    EXPECT_THAT(job.regroup(true, {.afresh = !stays}), is_report(3, !stays, true, !stays, 1));
    EXPECT_EQ(norm(job.rig->residuals()) == 0, !stays);
  });
}

TEST_P(Regroups, WithTheSameRanksNoBitChanges) {
  on_ranks([](Peer world, Stream stream) {
    for (const SharerOptions& options : each_exchange_and_codec(*world)) {
      SCOPED_TRACE(way_of(options));
      Job job(*world, stream, options);
      Job twin(*world, stream, options);
      for (const float factor : {1.0F, 0.5F, 0.8F}) {
        job.step(factor);
        twin.step(factor);
        EXPECT_TRUE(same_bits(job.result, twin.result));
        const std::weak_ptr<Transport> old = job.transport;
        job.regroup(true);
        EXPECT_TRUE(old.expired());
      }
      EXPECT_TRUE(same_bits(job.held(), twin.held()));
    }
  });
}

TEST_P(Regroups, TheBudgetOutlastsAGroupOfOneAndTheStatisticsStayOwn) {
  on_ranks([](Peer world, Stream stream) {
    const bool stays = world->rank() == victim;
    Job job(*world, stream, {.bits = auto_bits, .least_bits = 8});
    Sharer& sharer = job.rig->sharer;
    sharer.set_bits(0.5, std::array<std::string, 1>{"embedding"}, stream);
    while (sharer.budget().measuring) job.step(0.25F);
    const Budget before = sharer.budget();
    const SharerStats stats = sharer.stats(stream);
    if (!stays) job.restart();

    job.regroup(stays);
    if (stays) {
      EXPECT_EQ(sharer.route().exchange, Exchange::dense);
      job.step(0.25F);
    }
    job.regroup(true);
    const Budget& after = job.rig->sharer.budget();
    EXPECT_TRUE(after.automatic && !after.measuring);
    EXPECT_EQ(after.tensors, before.tensors);
    EXPECT_EQ(job.rig->sharer.usual_factors(stream), Floats(4, 0.25F));
    const SharerStats now = job.rig->sharer.stats(stream);
    EXPECT_EQ(now.steps, stays ? stats.steps + 1 : 0);
    EXPECT_EQ(now.dense_bytes, stays ? stats.dense_bytes : 0);

    job.step(0.25F);
    job.expect_equal_results();
    job.expect_law();
    const std::vector<std::byte> state = job.rig->sharer.state(stream);
    EXPECT_TRUE(job.rig->sharer.restore(std::array{std::span(state)}, stream).exact);
  });
}

TEST_P(Regroups, WhatCannotWorkIsRefusedByAllRanks) {
  on_ranks([](Peer world, Stream stream) {
    Job job(*world, stream, {.exchange = Exchange::gather, .rollback = false});
    job.step();
    EXPECT_THAT([&] { job.rig->sharer.regroup(nullptr); }, fails_with(ErrorCode::invalid_argument, "null"));
    Sharer other(in_process_transports(1, {device()}).front(), job.rig->tensors, {.bits = 2});
    EXPECT_THAT([&] { (world->rank() == victim ? other : job.rig->sharer).regroup(world, {}, stream); },
                fails_with(ErrorCode::mismatch, "ranks disagree on bits"));
    job.step();
    job.expect_law();

    job.transport->fail_after(1, before_sending);
    job.expect_step_to_fail();
    EXPECT_THAT([&] { job.regroup(true); },
                fails_with(ErrorCode::invalid_argument, "cannot undo its failed"));
    EXPECT_THAT(job.regroup(true, {.afresh = true}), is_report(2, world->rank() != 0, true, true, ranks()));
    job.step();
    job.expect_equal_results();
  });
}

using NodeRegroups = RanksTest;

TEST_P(NodeRegroups, TwoLevelsOutlastANodeThatLeavesAndComesBack) {
  on_ranks([](Peer world, Stream stream) {
    const int node = world->rank() / 2;
    const bool stays = node != victim;
    for (const bool shaping : {true, false}) {
      Job job(*world, stream, {.exchange = Exchange::two_level, .node = node, .shaping = shaping});
      gather_for_a_loss(job);
      job.step();
      job.step(0.5F);
      const Regrouped found = lose_in_mid_step(job, stays);
      if (stays) {
        EXPECT_THAT(found, is_report(2, false, false, false, 2));
        EXPECT_EQ(job.rig->sharer.route().exchange, Exchange::two_level);
      }
      go_on_and_add(job, 2, stays);
      EXPECT_EQ(job.rig->sharer.route().exchange, Exchange::two_level);
    }
  });
}

/// The cases need a rank to lose and two to differ. Four ranks have two levels.
std::vector<RanksSetup> regrouping_setups() {
  std::vector<RanksSetup> setups = setups_of({4, 5});
  std::erase_if(setups, [](const RanksSetup& setup) { return setup.ranks < 3; });
  return setups;
}

INSTANTIATE_TEST_SUITE_P(On, Regroups, testing::ValuesIn(regrouping_setups()),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Regroups);

std::vector<RanksSetup> three_nodes() {
  std::vector<RanksSetup> setups = setups_of({6});
  std::erase_if(setups, [](const RanksSetup& setup) { return setup.ranks != 6; });
  return setups;
}

INSTANTIATE_TEST_SUITE_P(On, NodeRegroups, testing::ValuesIn(three_nodes()),
                         testing::PrintToStringParamName());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(NodeRegroups);

}  // namespace
}  // namespace gradwire::test
