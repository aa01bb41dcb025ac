// Ranks leave and join. The ledger of each test holds the law of docs/regrouping.md against the Sharers.

#include <cstdlib>
#include <filesystem>

#include "share/sharer_rig.hpp"
#include "support/forwarding_transport.hpp"
#include "support/gpu_counter.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

/// Fails at a chosen collective, as a transport does that loses a peer.
class Doomed final : public ForwardingTransport {
 public:
  enum class When : std::uint8_t { before_sending, after_sending };

  /// One that `is_late` behaves like NCCL: its collectives return, and a later call throws.
  explicit Doomed(std::shared_ptr<Transport> inner, bool is_late = false)
      : ForwardingTransport(std::move(inner)), is_late_(is_late) {}

  /// So many collectives still succeed.
  void fail_after(int collectives, When when) {
    fatal_ = calls + collectives;
    when_ = when;
  }

  [[nodiscard]] Progress progress() const override {
    return is_late_ ? Progress::queued : ForwardingTransport::progress();
  }
  void check(Stream stream) override {
    throw_if_failed();
    ForwardingTransport::check(stream);
  }
  void synchronize(Stream stream) override {
    throw_if_failed();
    ForwardingTransport::synchronize(stream);
  }
  void all_gather(View data, Stream stream) override {
    run([&] { ForwardingTransport::all_gather(data, stream); });
    if (has_failed_ && leaves_garbage) zero(data, stream);
  }
  void all_reduce(View data, Stream stream) override {
    run([&] { ForwardingTransport::all_reduce(data, stream); });
  }
  void all_to_all(std::span<const ConstView> sent, std::span<const View> received, Stream stream) override {
    run([&] { ForwardingTransport::all_to_all(sent, received, stream); });
  }
  void all_gather_host(View data) override {
    run([&] { ForwardingTransport::all_gather_host(data); });
    throw_if_failed();
  }

  int calls = 0;
  bool leaves_garbage = false;

 private:
  void run(const std::function<void()>& collective) {
    throw_if_failed();
    has_failed_ = calls++ == fatal_;
    if (!has_failed_ || when_ == When::after_sending) collective();
    if (!is_late_) throw_if_failed();
  }

  void throw_if_failed() const {
    if (has_failed_) throw Error(ErrorCode::transport, "a peer was lost");
  }

  bool is_late_;
  bool has_failed_ = false;
  int fatal_ = -1;
  When when_{};
};

using enum Doomed::When;

constexpr int victim = 1;

/// One rank of a job whose members change. The ledger's sums go over all ranks of `world`, members or not.
struct Job {
  Job(Transport& all, Stream of_rank, const SharerOptions& given, bool late = false, bool tracks = true)
      : world(all), stream(of_rank), options(given), is_late(late), source(Pattern::gaussian, all) {
    options.threads = 1;
    options.track_dropped = tracks;
    options.rebalance = false;  // So all steps have equally many collectives.
    connect(true);
    make_rig(transport);
    owed.resize(rig->size());
  }

  /// Collective over the world.
  void connect(bool is_member, Seconds timeout = test_timeout) {
    const std::shared_ptr<Transport> inner = launcher().split(world, is_member, timeout);
    transport = is_member ? std::make_shared<Doomed>(inner, is_late) : nullptr;
  }

  /// Collective over the world. Only members get a report.
  Regrouped regroup(bool is_member, RegroupOptions how = {}) {
    connect(is_member);
    return is_member ? rig->sharer.regroup(transport, how, stream) : Regrouped{};
  }

  void make_rig(Peer over) {
    rig.emplace(over, stream,
                std::vector<TensorSpec>{{"embedding", (5 * 8192) + 237},
                                        {"none", 0},
                                        {"weight", 67 * 73, DType::float32, {67, 73}},
                                        {"bias", 13}},
                options);
    rig->group(options.nd4j ? Grouping{{0, 1, 2, 3}} : Grouping{{3, 1}, {0}, {2}});
  }

  /// The residuals are lost with the process, which starts again alone.
  void restart() {
    write_off();
    transport.reset();
    make_rig(in_process_transports(1, {world.device()}).front());
  }

  /// Counts the residuals as lost.
  void write_off() { add(owed, held(), -1); }

  /// Draws a gradient, and averages it.
  void try_step() {
    gradient = source.next(rig->size());
    const int before = transport->calls;
    result = rig->result_of(gradient);
    collectives = transport->calls - before;
  }

  void expect_step_to_fail() {
    EXPECT_THAT([&] { try_step(); }, testing::Throws<Error>());
  }

  /// Uses the result, and enters it for this rank and for those that have `missed` it.
  void use(float factor, int missed = 0) {
    if (!options.nd4j && options.rollback) rig->sharer.applied(factor, stream);
    add(owed, gradient, factor);
    const int shares = options.exchange == Exchange::reduce_scatter ? transport->ranks() : 1 + missed;
    for_own_shards([&](std::size_t index) { owed[index] -= double{factor} * shares * result[index]; });
  }

  void step(float factor = 1) {
    try_step();
    use(options.nd4j || !options.rollback ? 1 : factor);
  }

  void for_own_shards(const std::function<void(std::size_t)>& visit) {
    for (std::size_t tensor = 0; tensor < rig->tensors.size(); ++tensor) {
      const Shard shard = rig->sharer.shard(rig->tensors[tensor].name, transport->rank());
      for (std::int64_t at = 0; at < shard.elements; ++at) visit(rig->start_of(tensor) + shard.first + at);
    }
  }

  /// What the residuals and the dropped sums are worth at their usual factor.
  Floats held() {
    const float usual = rig->sharer.usual_factors(stream).front();
    Floats values = rig->residuals();
    std::ranges::transform(values, options.track_dropped ? rig->dropped() : Floats(values.size()),
                           values.begin(),
                           [&](float left, float lost) { return (usual > 0 ? usual : 1) * (left + lost); });
    return values;
  }

  /// Collective over the world. The mean of what is owed and not held.
  Floats imbalance() {
    std::vector<double> missing = owed;
    add(missing, held(), -1);
    return mean_over_ranks(world, missing, stream);
  }

  /// Collective over the world. Gradients are about 1, and a message that came twice would leave over 0.1.
  void expect_law() {
    const Floats mean = imbalance();
    EXPECT_LT(norm(std::span(mean)) / std::sqrt(mean.size()), options.pack_residuals ? 2e-4 : 1e-5);
  }

  void expect_equal_results() {
    if (options.exchange == Exchange::reduce_scatter) return;
    EXPECT_EQ(count_nan(result), 0);
    EXPECT_TRUE(same_on_all_ranks(world, result));
  }

  static void add(std::vector<double>& sums, const Floats& values, double factor) {
    for (std::size_t index = 0; index < sums.size(); ++index) sums[index] += factor * values[index];
  }

  Transport& world;
  Stream stream;
  SharerOptions options;
  bool is_late;
  Gradients source;
  std::shared_ptr<Doomed> transport;
  std::optional<SharerRig> rig;
  Floats gradient;
  Floats result;
  std::vector<double> owed;  ///< This rank's gradients, less its shares of the results and what it has lost.
  int collectives = 0;       ///< Of the last step that succeeded.
};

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

/// The other transports find a loss only at their deadline.
bool sees_a_loss_at_once(const Transport& transport) { return transport.name() == "in-process"; }

/// NCCL takes a second or so to start.
bool starts_slowly(const Transport& transport) { return transport.name() == "nccl"; }

/// All ranks regroup, on a transport that will not wait long for a lost one.
void gather_for_a_loss(Job& job) {
  const Seconds brief(starts_slowly(job.world) ? 6 : 4);
  job.connect(true, sees_a_loss_at_once(job.world) ? test_timeout : brief);
  job.rig->sharer.regroup(job.transport, {}, job.stream);
}

/// The transports of those that stay really fail, and they regroup. The others restart.
Regrouped lose_in_mid_step(Job& job, bool stays) {
  if (!stays) job.transport->fail_after(job.options.nd4j ? 0 : job.collectives / 2, before_sending);
  job.expect_step_to_fail();
  // Ending an NCCL communicator may wait for the peers, so there the lost rank only falls silent.
  const std::shared_ptr<Transport> silent = job.world.name() == "nccl" ? job.transport : nullptr;
  if (!stays) job.restart();
  return job.regroup(stays);
}

using Regroups = RanksTest;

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

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// Collective. Rank 0 gets its descriptors, threads, bytes on the heap and allocations on the GPU.
std::array<std::int64_t, 4> usage_of(Transport& world) {
  // Where ranks are threads, the others stand still meanwhile.
  barrier(world);
  std::array<std::int64_t, 4> usage{};
  if (world.rank() == 0) {
    usage = {entries_in("/proc/self/fd"), entries_in("/proc/self/task"), heap_bytes(), live_gpu_allocations};
  }
  barrier(world);
  return usage;
}

/// What malloc's caches hold counts as in use, and those of five ranks slowly take about 100 KiB more.
auto is_no_more_than(const std::array<std::int64_t, 4>& usage) {
  const auto [descriptors, threads, bytes, gpu_allocations] = usage;
  return testing::ElementsAre(descriptors, threads, testing::Le(bytes + (192 << 10)), gpu_allocations);
}

/// GRADWIRE_REGROUPS sets the count for every transport.
int measured_regroups(const Transport& transport) {
  if (const char* regroups = std::getenv("GRADWIRE_REGROUPS")) return std::stoi(regroups);
  return starts_slowly(transport) ? 20 : 200;
}

TEST_P(Regroups, DescriptorsThreadsAndMemoryStayFlat) {
  on_ranks([](Peer world, Stream stream) {
    SharerRig rig(world, stream, {{"weight", 67 * 73, DType::float32, {67, 73}}},
                  {.exchange = Exchange::sharded, .threads = 1});
    rig.group({{0}});
    const Floats values = Gradients(Pattern::gaussian, *world).next(rig.size());
    const auto usage_after = [&](int regroups) {
      for (int left = regroups - 1; left >= 0; --left) {
        const bool is_member = left % 2 == 0 || world->rank() != left % ranks();
        const std::shared_ptr<Transport> group = launcher().split(*world, is_member, test_timeout);
        if (!is_member) continue;
        rig.sharer.regroup(group, {}, stream);
        if (left % 5 == 0) static_cast<void>(rig.result_of(values));
      }
      return usage_of(*world);
    };
    const auto warm = usage_after(starts_slowly(*world) ? 6 : 20);
    EXPECT_EQ(warm.back() > 0, world->device().is_cuda() && world->rank() == 0);
    EXPECT_THAT(usage_after(measured_regroups(*world)), is_no_more_than(warm));
  });
}

TEST_P(Regroups, TheyStayFlatWhenTransportsFail) {
  on_ranks([](Peer world, Stream stream) {
    Job job(*world, stream, {.bits = 8, .exchange = Exchange::gather});
    const auto usage_after = [&](int losses) {
      for (int loss = 0; loss < losses; ++loss) {
        gather_for_a_loss(job);
        job.transport->reserve(std::size_t{4} << 20U);
        job.step();
        lose_in_mid_step(job, world->rank() != victim);
      }
      // MPI's next start frees what was sent to the victim.
      job.regroup(true);
      return usage_of(*world);
    };
    const bool is_quick = has_quick_steps(*world);
    const auto warm = usage_after(is_quick ? 20 : 1);
    EXPECT_THAT(usage_after(is_quick ? 200 : 2), is_no_more_than(warm));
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
