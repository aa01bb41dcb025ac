// Steps made of start and wait: grouping, overlap, misuse, and long runs.

#include <unistd.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "core/fail.hpp"
#include "share/balance.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

constexpr ErrorCode invalid = ErrorCode::invalid_argument;

using Buckets = RanksTest;

TEST_P(Buckets, AnyGroupingAtAnyTimeGivesTheResultsOfAverage) {
  on_ranks([](Peer transport, Stream stream) {
    // Two tensors of one length swap places, and each must keep its own residual.
    std::vector<TensorSpec> tensors = model(ranks());
    tensors.push_back({"twin of weight", tensors[2].elements});
    for (const SharerOptions& options : each_exchange(*transport, {.track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      // The order of a float32 sum over ranks may depend on the grouping.
      const bool exact = options.exchange != Exchange::dense && options.exchange != Exchange::two_level;
      SharerRig whole(transport, stream, tensors, options);
      SharerRig grouped(transport, stream, tensors, options);
      Balance balance(*transport, grouped);
      Gradients source(Pattern::heavy_tailed, *transport);
      for (const Grouping& grouping :
           {Grouping{{0, 1, 2, 3, 4, 5}}, Grouping{{0, 1, 5, 3, 4, 2}}, Grouping{},
            Grouping{{5}, {4}, {3}, {2}, {1}, {0}}, Grouping{{2, 0, 4}, {1, 3, 5}}}) {
        grouped.group(grouping);
        const Floats values = source.next(whole.size());
        Floats result = values;
        balance.average(result);
        if (exact) {
          EXPECT_TRUE(same_bits(result, whole.result_of(values))) << testing::PrintToString(grouping);
        }
      }
      balance.expect_balance();
      EXPECT_TRUE(!exact || same_bits(grouped.residuals(), whole.residuals()));
    }
  });
}

TEST_P(Buckets, CollectGivesResultsInMidStepAndTheStepIsStillUndoneAsOne) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport, {})) {
      SCOPED_TRACE(way_of(options));
      SharerRig waiting(transport, stream, model(ranks()), options);
      SharerRig collecting(transport, stream, model(ranks()), options);
      const Grouping grouping{{2, 3}, {0, 1, 4}};
      waiting.group(grouping);
      collecting.group(grouping);
      const Floats values = Gradients(Pattern::gaussian, *transport).next(waiting.size());
      const Floats expected = waiting.result_of(values);
      const Floats owed_before = collecting.residuals();
      collecting.put(values);
      for (std::size_t bucket = 0; bucket < grouping.size(); ++bucket) {
        Floats result;
        collecting.start(bucket);
        collecting.sharer.collect(stream);
        collecting.peek(result);
        for (const std::size_t tensor : grouping[bucket]) {
          EXPECT_TRUE(same_bits(collecting.part(result, tensor), waiting.part(expected, tensor)));
        }
      }
      collecting.sharer.wait(stream);
      EXPECT_EQ(collecting.sharer.stats(stream).steps, 1);
      collecting.sharer.roll_back(stream);
      EXPECT_TRUE(same_bits(collecting.residuals(), owed_before));
    }
  });
}

TEST_P(Buckets, ATensorThatIsLeftOutKeepsItsGradientAndItsResidual) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport, {.decay = 0.5, .track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, model(ranks()), options);
      const Grouping overlapping{{0, 1, 2, 3, 4}, {2, 3}, {0, 4}};
      rig.group(overlapping);
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      for (const std::size_t bucket : {1, 0, 2, 1, 0}) {
        const Floats values = source.next(rig.size());
        const Floats owed_before = rig.residuals();
        Floats result;
        rig.put(values);
        rig.start(bucket);
        rig.sharer.wait(stream);
        rig.get(result);
        const Floats owed = rig.residuals();
        for (std::size_t tensor = 0; tensor < rig.tensors.size(); ++tensor) {
          if (std::ranges::count(overlapping[bucket], tensor) > 0) {
            balance.offer(values, tensor);
            balance.receive(result, tensor);
          } else {
            EXPECT_TRUE(same_bits(rig.part(result, tensor), rig.part(values, tensor)));
            EXPECT_TRUE(same_bits(rig.part(owed, tensor), rig.part(owed_before, tensor)));
          }
        }
      }
      balance.expect_balance();
    }
  });
}

TEST_P(Buckets, MisuseIsRefusedAndLosesNothing) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport)) {
      SCOPED_TRACE(way_of(options));
      SharerRig careful(transport, stream, model(ranks()), options);
      SharerRig careless(transport, stream, model(ranks()), options);
      Sharer& sharer = careless.sharer;
      careful.group(three_buckets());
      careless.group(three_buckets());
      const auto make = [&](const std::vector<std::size_t>& indices) { return sharer.bucket(indices); };
      const Bucket overlapping = make({2, 4});
      EXPECT_THAT([&] { return make({0, 5}); }, fails_with(invalid, "5"));
      EXPECT_THAT([&] { return make({}); }, fails_with(invalid, "at least 1 tensor"));
      EXPECT_THAT([&] { return make({2, 0, 2}); }, fails_with(invalid, "twice"));

      Gradients source(Pattern::gaussian, *transport);
      Floats values = source.next(careful.size());
      const Floats expected = careful.result_of(values);
      careless.put(values);
      careless.start(0);
      // Only the last rank errs, so a refusal that is not local would leave it out of step.
      if (transport->rank() == ranks() - 1) {
        const std::vector<View>& views = careless.views;
        const Bucket& weight = careless.buckets[2].bucket;
        const auto start = [&](const Bucket& bucket, const std::vector<View>& with) {
          sharer.start(bucket, with, stream);
        };
        EXPECT_THAT([&] { careless.start(0); }, fails_with(invalid, "\"bias\""));
        EXPECT_THAT(([&] { start(overlapping, {views[2], views[4]}); }), fails_with(invalid, "\"bias\""));
        EXPECT_THAT([&] { start(careful.buckets[2].bucket, {views[2]}); },
                    fails_with(invalid, "another Sharer"));
        EXPECT_THAT([&] { start(weight, {}); }, fails_with(invalid, "gradient"));
        EXPECT_THAT([&] { start(weight, {views[0]}); }, fails_with(invalid, "\"weight\""));
        EXPECT_THAT([&] { sharer.average(views, stream); }, fails_with(invalid, "wait"));
        EXPECT_THAT([&] { return sharer.stats(stream); }, fails_with(invalid, "wait"));
        EXPECT_THAT([&] { return sharer.residual("bias"); }, fails_with(invalid, "wait"));
        EXPECT_THAT([&] { sharer.save("/dev/null/unused", {}, stream); }, fails_with(invalid, "wait"));
        EXPECT_THAT([&] { return sharer.load("/dev/null/unused", stream); }, fails_with(invalid, "wait"));
      }
      careless.start(1);
      // Making a bucket in mid-step is no misuse.
      sharer.start(make({2}), std::array{careless.views[2]}, stream);
      sharer.wait(stream);
      careless.get(values);
      EXPECT_TRUE(same_bits(values, expected));
      EXPECT_TRUE(same_bits(careless.residuals(), careful.residuals()));
    }
  });
}

TEST_P(Buckets, ThoseThatDifferBetweenRanksAreRefusedOnEveryRank) {
  if (ranks() == 1) GTEST_SKIP() << "one rank cannot disagree";
  on_ranks([](Peer transport, Stream stream) {
    const SharerOptions options = each_exchange(*transport).front();
    SharerRig careful(transport, stream, model(ranks()), options);
    SharerRig careless(transport, stream, model(ranks()), options);
    const std::string last = concat("rank ", ranks() - 1);
    const auto make = [&](const std::vector<std::size_t>& odd) {
      return careless.sharer.bucket(transport->rank() == ranks() - 1 ? odd : std::vector<std::size_t>{0, 2});
    };
    for (const std::vector<std::size_t>& odd : Grouping{{2, 0}, {0, 3}, {0}, {0, 2, 4}}) {
      EXPECT_THAT([&] { return make(odd); }, fails_with(ErrorCode::mismatch, last));
    }
    EXPECT_THAT([&] { return make({99}); }, fails_with(invalid, last));
    const Floats values = Gradients(Pattern::gaussian, *transport).next(careful.size());
    EXPECT_TRUE(same_bits(careless.result_of(values), careful.result_of(values)));
  });
}

TEST_P(Buckets, StartedInDifferentOrdersGiveNaNAndAnErrorOnEveryRank) {
  if (ranks() == 1) GTEST_SKIP() << "one rank cannot disagree";
  on_ranks([](Peer transport, Stream stream) {
    // Every rank owns an equal shard of both, so that the messages are of one size.
    const std::int64_t elements = ranks() * shard_elements;
    for (SharerOptions options : each_exchange(*transport)) {
      SCOPED_TRACE(way_of(options));
      options.shaping = options.exchange == Exchange::gather;  // Elsewhere the sides have unlike owners.
      SharerRig rig(transport, stream, {{"first", elements}, {"second", elements}}, options);
      rig.group({{0}, {1}});
      if (transport->rank() == ranks() - 1) std::swap(rig.buckets[0], rig.buckets[1]);
      Floats values(rig.size(), 1);
      EXPECT_THAT([&] { rig.average(values); }, fails_with(ErrorCode::mismatch, "rank "));
      values = download(rig.buffer.view(), stream);
      for (const std::size_t tensor : {0, 1}) {
        EXPECT_EQ(count_nan(rig.own_part(values, tensor)), rig.own_part(values, tensor).size());
      }
    }
  });
}

/// Signals from one rank to others that do not use the transport, and so may pass in mid-step.
class Signals {
 public:
  /// Collective.
  explicit Signals(Transport& transport)
      : folder_(testing::TempDir() +
                concat("gradwire-signals-", comm::gather_records(transport, getpid())[0])),
        transport_(transport) {
    if (transport.rank() == 0) std::filesystem::create_directory(folder_);
    barrier(transport);
  }

  /// Collective.
  void remove() const {
    barrier(transport_);
    if (transport_.rank() == 0) std::filesystem::remove_all(folder_);
  }

  void raise(const std::string& name) const { std::ofstream(folder_ / name).put('1'); }

  [[nodiscard]] bool await(const std::string& name) const {
    const auto deadline = std::chrono::steady_clock::now() + (test_timeout / 4);
    while (!std::filesystem::exists(folder_ / name)) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return true;
  }

 private:
  std::filesystem::path folder_;
  Transport& transport_;
};

TEST_P(Buckets, StartReturnsWhilePeersAreLateAndTheExchangeGoesOnWithoutWait) {
  if (ranks() == 1) GTEST_SKIP() << "one rank has no peers";
  on_ranks([](Peer transport, Stream stream) {
    const Signals signals(*transport);
    for (const SharerOptions& options : each_exchange(*transport)) {
      const std::string way(way_of(options));
      SharerRig rig(transport, stream, model(ranks()), options);
      rig.group(three_buckets());
      Floats values(rig.size());
      for (int step = 0; step < 2; ++step) rig.average(values);  // The second begins with a review.
      std::ranges::fill(rig.part(values, 4), 2 * transport->rank());
      rig.put(values);
      if (transport->rank() != 0) {
        EXPECT_TRUE(signals.await(way + " started")) << way << ": start waited for the peers";
      }
      for (std::size_t bucket = 0; bucket < rig.buckets.size(); ++bucket) rig.start(bucket);
      if (transport->rank() == 0) {
        signals.raise(way + " started");
        EXPECT_TRUE(signals.await(way + " done")) << way << ": the exchange stood still until wait";
      }
      rig.sharer.wait(stream);
      rig.get(values);
      if (transport->rank() == ranks() - 1) signals.raise(way + " done");
      for (const float mean : rig.own_part(values, 4)) EXPECT_NEAR(mean, ranks() - 1, 1e-5);
    }
    signals.remove();
  });
}

TEST_P(Buckets, ASharerMayBeMovedOrDestroyedInMidStep) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : each_exchange(*transport)) {
      SharerRig rig(transport, stream, model(ranks()), options);
      rig.group(three_buckets());
      rig.put(Floats(rig.size(), 1));
      rig.start(1);
      {
        Sharer moved = std::move(rig.sharer);
        moved.start(rig.buckets[2].bucket, rig.buckets[2].views, stream);
        // The Sharer must keep what a started bucket needs.
        rig.buckets.pop_back();
      }
      EXPECT_THAT(comm::gather_records(*transport, 7), testing::Each(7)) << way_of(options);
    }
  });
}

/// GRADWIRE_SOAK_STEPS sets the length of every run.
int soak_steps(const Transport& transport, Exchange exchange) {
  if (const char* steps = std::getenv("GRADWIRE_SOAK_STEPS")) return std::stoi(steps);
  if (!has_quick_steps(transport)) return transport.device().is_cuda() ? 6 : 50;
  return transport.ranks() == 3 && exchange == Exchange::sharded ? 10'000 : 100;
}

TEST_P(Buckets, ALongRunWithRandomDelaysStaysInStepAndInItsMemory) {
  on_ranks([](Peer transport, Stream stream) {
    for (SharerOptions options : each_exchange(*transport, {.rollback = true, .track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      options.rebalance = options.exchange == Exchange::sharded;  // Its reviews use the heap for a moment.
      SharerRig rig(transport, stream, {{"a", 4099}, {"b", 7}, {"c", 1531}, {"d", 2003}}, options);
      rig.group({{3, 1}, {0}, {2}});
      Balance balance(*transport, rig);
      GradientSource source(Pattern::gaussian, rig.size(), transport->rank());
      std::minstd_rand random(1 + transport->rank());
      const auto dawdle = [&] {
        if (random() % 32 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
      };
      Floats values(rig.size());
      const auto run = [&](int first, int last) {
        for (int step = first; step < last; ++step) {
          source.fill(values);
          const bool spoiled = step % 41 == 3;
          if (!spoiled) balance.offer(values);
          if (spoiled && transport->rank() == step % ranks()) values[(step * 997L) % rig.size()] = NAN;
          rig.put(values);
          for (std::size_t bucket = 0; bucket < rig.buckets.size(); ++bucket) {
            dawdle();
            rig.start(bucket);
          }
          dawdle();
          rig.sharer.wait(stream);
          rig.get(values);
          if (!spoiled) balance.receive(values);
        }
        barrier(*transport);
        const std::array used{heap_allocations_in_process(), buffer_allocations(), heap_bytes()};
        barrier(*transport);
        return used;
      };
      const int steps = soak_steps(*transport, options.exchange);
      const auto warm = run(0, 2);
      const auto end = run(2, steps);
      EXPECT_TRUE(options.rebalance || end[0] == warm[0]) << "calls of operator new";
      EXPECT_EQ(end[1], warm[1]) << "buffers";
      // The CUDA driver, MPI and NCCL grow pools of their own.
      EXPECT_LE(end[2] - warm[2], has_quick_steps(*transport) ? 1 << 16 : 1 << 24) << "bytes from malloc";
      balance.expect_balance();
      EXPECT_LE(norm(rig.residuals()), 2 * std::sqrt(1.0 * ranks() * rig.size()));
      EXPECT_EQ(rig.sharer.stats(stream).steps, steps);
    }
  });
}

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(Buckets);

using AbsentPeer = DeviceTest;

TEST_P(AbsentPeer, GivesATimeoutAndTheSharerCanStillBeDestroyed) {
  for (const bool waits : {true, false}) {
    // The test holds the transports, so that the others cannot see that a rank has gone.
    const auto transports = in_process_transports(3, {device(), Seconds(1)});
    run_threads(transports, [&](Peer transport, Stream stream) {
      SharerRig rig(transport, stream, {{"weight", 5000}, {"bias", 3}},
                    {.exchange = Exchange::sharded, .threads = 1});
      rig.group({{0}, {1}});
      if (transport->rank() == 2) return;
      if (!waits) {
        rig.start(0);
        return;
      }
      const auto fails = testing::Throws<Error>(testing::AllOf(
          testing::Property(&Error::code, testing::AnyOf(ErrorCode::timeout, ErrorCode::transport)),
          testing::Property(&Error::what, testing::HasSubstr("rank 2"))));
      Floats values(rig.size());
      EXPECT_THAT([&] { rig.average(values); }, fails);
      EXPECT_THAT([&] { rig.average(values); }, fails) << "a later step must say the same";
    });
  }
}

GRADWIRE_ON_ALL_DEVICES(AbsentPeer);

using MainThreadOnly = RanksTest;

TEST_P(MainThreadOnly, StartIsRefusedAndAverageWorks) {
  std::atomic<bool> applies = true;
  on_ranks([&](Peer transport, Stream stream) {
    if (transport->progress() != Progress::one_thread) {
      applies = false;
      return;
    }
    SharerRig rig(transport, stream, {{"bias", 3}}, {.exchange = Exchange::sharded});
    Floats values(3, 2.0F * transport->rank());
    const auto overlapped = [&] {
      rig.group({{0}});
      rig.average(values);
    };
    EXPECT_THAT(overlapped, fails_with(invalid, "MPI_THREAD_SERIALIZED"));
    rig.group({});
    EXPECT_THAT(rig.result_of(values), testing::Each(testing::FloatEq(ranks() - 1)));
  });
  if (!applies) GTEST_SKIP() << "any thread may use this transport";
}

TEST_P(MainThreadOnly, AverageFromAnotherThreadIsRefusedBeforeItChangesAResidual) {
  std::atomic<bool> applies = true;
  on_ranks([&](Peer transport, Stream stream) {
    applies = transport->progress() == Progress::one_thread;
    if (!applies) return;
    SharerRig rig(transport, stream, {{"weight", 10'007}}, {.exchange = Exchange::gather});
    rig.put(Gradients(Pattern::gaussian, *transport).next(rig.size()));
    std::thread([&] {
      EXPECT_THAT([&] { rig.step(); }, fails_with(invalid, "MPI_THREAD_SERIALIZED"));
    }).join();
    EXPECT_THAT(rig.residuals(), testing::Each(0.0F));
  });
  if (!applies) GTEST_SKIP() << "any thread may use this transport";
}

GRADWIRE_ON_ALL_TRANSPORTS(MainThreadOnly);

}  // namespace
}  // namespace gradwire::test
