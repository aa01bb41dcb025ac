// Jobs that go on from a checkpoint, through the public Sharer.

#include <limits>
#include <map>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "share/checkpoint/checkpoint.hpp"
#include "share/checkpoint/rig.hpp"
#include "share/checkpoint/verified.hpp"
#include "support/gradients.hpp"
#include "support/same_bits.hpp"

namespace gradwire::test {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using Groups = std::vector<std::vector<std::size_t>>;

/// "a" and "c" have one length, so only their names tell them apart.
const std::vector<TensorSpec> model{{"a", 9001}, {"bias", 9}, {"empty", 0}, {"c", 9001}};
constexpr std::size_t model_elements = 9001 + 9 + 9001;

SharerOptions options_for(Exchange exchange, std::optional<int> node = std::nullopt) {
  return {.exchange = exchange, .node = node, .track_dropped = true, .threads = 1};
}

Floats gradient(int step, int rank) {
  std::mt19937 random((step * 64) + rank);
  const auto uniform = [&] { return (static_cast<float>(random() >> 8) * 0x1p-23F) - 1; };
  Floats values(model_elements);
  // A scale that falls keeps step sizes and thresholds on the move.
  for (float& value : values) value = uniform() * uniform() * 24 / static_cast<float>(step + 4);
  return values;
}

enum class Owed : std::uint8_t { residual, dropped };

/// Its vectors are in the order of `model`, whatever the order of `tensors`.
class Job {
 public:
  Job(Peer transport, Stream stream, const SharerOptions& options,
      const std::vector<TensorSpec>& tensors = model)
      : sharer(transport, tensors, options),
        transport_(transport),
        stream_(stream),
        buffer_(transport->device(), DType::float32, model_elements) {
    std::map<std::string, View> by_name;
    std::int64_t start = 0;
    for (const TensorSpec& tensor : model) {
      by_name[tensor.name] = buffer_.view().slice(start, tensor.elements);
      start += tensor.elements;
    }
    for (const TensorSpec& tensor : tensors) views_.push_back(by_name[tensor.name]);
  }

  Floats average(Floats values, const Groups& groups = {}) {
    copy(view_of(values), buffer_.view(), stream_);
    std::vector<Bucket> buckets;
    std::vector<std::vector<View>> members;
    for (const auto& group : groups) {
      buckets.push_back(sharer.bucket(group));
      members.emplace_back();
      for (const std::size_t tensor : group) members.back().push_back(views_[tensor]);
    }
    for (std::size_t index = 0; index < groups.size(); ++index)
      sharer.start(buckets[index], members[index], stream_);
    groups.empty() ? sharer.average(views_, stream_) : sharer.wait(stream_);
    sharer.synchronize(stream_);
    return download(buffer_.view(), stream_);
  }

  /// The results of steps `first` to `end`, then the residuals and what was dropped.
  Floats run(int first, int end, const Groups& groups = {}) {
    Floats trace;
    const auto append = [&](const Floats& more) { trace.insert(trace.end(), more.begin(), more.end()); };
    for (int step = first; step < end; ++step) append(average(gradient(step, transport_->rank()), groups));
    append(state(Owed::residual));
    append(state(Owed::dropped));
    return trace;
  }

  /// Collective. Each rank first multiplies its vector by its own `weights`.
  Doubles mean(Owed vector, const Floats& weights = Floats(model_elements, 1)) {
    Floats own = state(vector);
    std::ranges::transform(own, weights, own.begin(), std::multiplies());
    const Floats all = comm::gather_records(*transport_, own);
    Doubles result(model_elements);
    for (std::size_t index = 0; index < all.size(); ++index)
      result[index % model_elements] += static_cast<double>(all[index]) / transport_->ranks();
    return result;
  }

  Sharer sharer;

 private:
  Floats state(Owed vector) {
    Floats all;
    for (const TensorSpec& tensor : model) {
      Floats part = download(
          vector == Owed::residual ? sharer.residual(tensor.name, stream_) : sharer.dropped(tensor.name),
          stream_);
      part.resize(tensor.elements);
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }

  std::shared_ptr<Transport> transport_;
  Stream stream_;
  Buffer buffer_;
  std::vector<View> views_;
};

void expect_exact_resume(Peer transport, Stream stream, const fs::path& folder, const SharerOptions& options,
                         bool after_overflow) {
  const Bytes note = bytes_of(concat("of rank ", transport->rank()));
  Job original(transport, stream, options);
  original.run(0, 3);
  if (options.rollback && !options.nd4j) original.sharer.applied(0.5F, stream);
  if (after_overflow) {
    Floats values = gradient(3, transport->rank());
    if (transport->rank() == transport->ranks() - 1) values.back() = std::numeric_limits<float>::infinity();
    const bool gets_results = original.sharer.shard("c", transport->rank()).elements > 0;
    const bool is_finite = std::isfinite(norm(original.average(values)));
    EXPECT_FALSE(gets_results && is_finite);
  }
  original.sharer.save(folder, note, stream);
  const Floats usual = original.sharer.usual_factors(stream);
  const Floats expected = original.run(4, 7);

  // One that has a state of its own, which the checkpoint must replace.
  Job resumed(transport, stream, options);
  if (after_overflow) resumed.run(20, 21);
  const std::optional<Resumed> found = resumed.sharer.load(folder, stream);
  EXPECT_TRUE(found && found->exact && found->ranks == transport->ranks() && found->attachment == note);
  EXPECT_EQ(resumed.sharer.usual_factors(stream), usual);
  EXPECT_TRUE(same_bits(resumed.run(4, 7), expected));
}

class Resume : public FolderTest {};
GRADWIRE_ON_ALL_TRANSPORTS(Resume);

TEST_P(Resume, IsBitExactForEveryWayToShare) {
  in_folder([](Peer transport, Stream stream, const fs::path& root) {
    SharerOptions nd4j = options_for(Exchange::automatic);
    nd4j.nd4j = Nd4jOptions{.threshold = 1, .clip_multiple = 2, .clip_period = 2};
    SharerOptions decaying = options_for(Exchange::gather);
    decaying.decay = 0.9;
    SharerOptions packing = options_for(Exchange::gather);
    packing.pack_residuals = true;
    for (SharerOptions options :
         {decaying, packing, options_for(Exchange::sharded), options_for(Exchange::dense),
          options_for(Exchange::reduce_scatter), nd4j}) {
      SCOPED_TRACE(options.nd4j ? "nd4j" : name_of(options.exchange));
      const fs::path folder = root / (options.nd4j ? "nd4j" : "native");
      expect_exact_resume(transport, stream, folder, options, false);
      // A collective of NCCL ranks that share a GPU is slow, and the rest adds nothing of the transport.
      if (transport->name() == "nccl") continue;
      expect_exact_resume(transport, stream, folder, options, true);
      options.rollback = false;
      if (!options.nd4j) expect_exact_resume(transport, stream, folder, options, true);
    }
  });
}

TEST_P(Resume, IsBitExactWithOtherBucketsAndAnotherOrderOfTensors) {
  in_folder([](Peer transport, Stream stream, const fs::path& folder) {
    for (const Exchange exchange : {Exchange::gather, Exchange::sharded}) {
      SCOPED_TRACE(name_of(exchange));
      Job original(transport, stream, options_for(exchange));
      original.run(0, 2, {{0, 1}, {2, 3}});
      original.sharer.save(folder, {}, stream);
      Job resumed(transport, stream, options_for(exchange), {model.rbegin(), model.rend()});
      const std::optional<Resumed> found = resumed.sharer.load(folder, stream);
      EXPECT_TRUE(found && found->exact);
      EXPECT_TRUE(same_bits(resumed.run(2, 4, {{3, 0}, {1}, {2}}), original.run(2, 4)));
    }
  });
}

TEST_P(Resume, FromMemoryIsBitExactAndNeedsEveryRanksStateOfOneStep) {
  on_ranks([](Peer transport, Stream stream) {
    using States = std::vector<std::span<const std::byte>>;
    Job first(transport, stream, options_for(Exchange::sharded));
    first.run(0, 2);
    const std::vector<std::byte> early = first.sharer.state(stream);
    first.run(2, 3);
    const std::vector<std::byte> state = first.sharer.state(stream);
    const Floats expected = first.run(3, 6);

    Job second(transport, stream, options_for(Exchange::sharded));
    const auto restoring = [&](const States& states) {
      return [&, states] { second.sharer.restore(states, stream); };
    };
    EXPECT_THAT(restoring({}), fails_with(ErrorCode::invalid_argument, "no rank was given a state"));
    EXPECT_THAT(restoring({state, early}), fails_with(ErrorCode::mismatch, "step 3"));
    EXPECT_THAT(restoring({std::span(state).first(state.size() - 1)}),
                fails_with(ErrorCode::bad_message, "state 0"));
    if (transport->ranks() > 1) {
      EXPECT_THAT(restoring(transport->rank() == 1 ? States{} : States{state}),
                  fails_with(ErrorCode::mismatch, "the state of rank 1"));
    }
    EXPECT_TRUE(second.sharer.restore(States{state}, stream).exact);
    EXPECT_TRUE(same_bits(second.run(3, 6), expected));
  });
}

TEST_P(Resume, AnImpossibleHistoryWithGoodChecksumsIsRefusedOnAllRanks) {
  on_ranks([](Peer transport, Stream stream) {
    const auto expect_refusal = [&](const SharerOptions& options, const auto& spoil, const char* text) {
      Job job(transport, stream, options);
      job.run(0, 2);
      const Bytes state = job.sharer.state(stream);
      Snapshot index = verified_index(state);
      if (transport->rank() == ranks() - 1) spoil(index);
      const Bytes spoiled = checkpoint::state(*transport, 2, index);
      const std::span<const std::byte> states[] = {spoiled};
      EXPECT_THAT([&] { job.sharer.restore(states, stream); }, fails_with(ErrorCode::bad_message, text));
      EXPECT_TRUE(job.sharer.state(stream) == state) << "a refusal changes nothing";
      EXPECT_TRUE(std::isfinite(norm(job.run(2, 3))));
    };
    constexpr std::size_t first_tile_word = 8;
    for (const std::uint32_t tile : {3U, ~0U}) {
      expect_refusal(
          options_for(Exchange::gather),
          [&](Snapshot& index) { index.tensors[0].history[first_tile_word] = tile; },
          "a segment of 3 tiles at tile");
    }
    expect_refusal(
        {.nd4j = Nd4jOptions{}, .track_dropped = true},
        [](Snapshot& index) { index.history[0] = index.history[1] = 0; }, "has the threshold 0");
  });
}

TEST_P(Resume, ARefusalLeavesTheJobAsItWas) {
  in_folder([](Peer transport, Stream stream, const fs::path& root) {
    const SharerOptions options = options_for(Exchange::sharded);
    Sharer(transport, {{"a", 9000}}, options).save(root / "shorter", {}, stream);
    Sharer(transport, model, {.nd4j = Nd4jOptions{}}).save(root / "nd4j", {}, stream);
    Job job(transport, stream, options);
    Job twin(transport, stream, options);
    job.sharer.save(root / "cut", {}, stream);
    on_first_rank(*transport, [&] { fs::resize_file(file_of(root / "cut", ranks() - 1), 1000); });
    job.run(0, 2);
    twin.run(0, 2);

    const auto loading = [&](const char* name) {
      return [&, name] { return job.sharer.load(root / name, stream); };
    };
    EXPECT_FALSE(loading("none")());
    EXPECT_THAT(loading("shorter"), fails_with(ErrorCode::mismatch, "\"a\" has 9000 elements"));
    EXPECT_THAT(loading("nd4j"), fails_with(ErrorCode::mismatch, "nd4j codec"));
    EXPECT_THAT(loading("cut"), fails_with(ErrorCode::bad_message, file_of(root / "cut", ranks() - 1)));
    EXPECT_TRUE(same_bits(job.run(2, 4), twin.run(2, 4)));
  });
}

/// The terms of the conservation law, summed over the jobs that follow each other in a folder.
struct Account {
  Doubles undelivered = Doubles(model_elements);  ///< Mean gradients less results.
  Doubles residual = Doubles(model_elements);     ///< The mean, at the last save.
  double gradient_norm = 0;
};

/// Collective. Resumes inexactly unless `first` is 0, takes three steps and saves. Every rank has an account.
void carry_on(Peer transport, Stream stream, const fs::path& folder, const SharerOptions& options, int first,
              Account& account) {
  Job job(transport, stream, options);
  const std::optional<Resumed> found = job.sharer.load(folder, stream);
  EXPECT_EQ(found && !found->exact, first > 0);
  EXPECT_LE(distance(job.mean(Owed::residual), account.residual), 1e-6 * norm(account.residual));

  for (int step = first; step < first + 3; ++step) {
    const Floats result = job.average(gradient(step, transport->rank()));
    for (std::size_t index = 0; index < model_elements; ++index) account.undelivered[index] -= result[index];
    for (int rank = 0; rank < transport->ranks(); ++rank) {
      const Floats given = gradient(step, rank);
      for (std::size_t index = 0; index < model_elements; ++index)
        account.undelivered[index] += static_cast<double>(given[index]) / transport->ranks();
      account.gradient_norm = std::max(account.gradient_norm, norm(given));
    }
  }
  account.residual = job.mean(Owed::residual);
  Doubles explained = job.mean(Owed::dropped);
  std::ranges::transform(explained, account.residual, explained.begin(), std::plus());
  EXPECT_LT(distance(account.undelivered, explained), 1e-5 * account.gradient_norm);
  if (job.sharer.route().exchange == Exchange::dense && !options.nd4j) {
    EXPECT_EQ(norm(account.residual), 0) << "the dense exchange delivers what it loaded";
  } else {
    EXPECT_GT(norm(account.residual), 0.01 * account.gradient_norm);
    EXPECT_LT(norm(account.residual), 3 * account.gradient_norm);
  }
  job.sharer.save(folder, {}, stream);
}

/// Like carry_on, by `ranks` threads in nodes of `per_node`.
void carry_on_threads(int ranks, int per_node, const fs::path& folder, SharerOptions options, int first,
                      Account& account) {
  std::vector<Account> accounts(ranks, account);
  on_threads(ranks, [&](Peer transport, Stream stream) {
    SharerOptions mine = options;
    mine.node = transport->rank() / per_node;
    carry_on(transport, stream, folder, mine, first, accounts[transport->rank()]);
  });
  account = accounts.front();
}

TEST_P(Resume, WithAnotherNumberOfRanksConserves) {
  in_folder([](Peer transport, Stream stream, const fs::path& root) {
    SharerOptions nd4j = options_for(Exchange::automatic);
    nd4j.nd4j = Nd4jOptions{.threshold = 1, .clip_multiple = 2, .clip_period = 2};
    SharerOptions decaying = options_for(Exchange::sharded);
    decaying.decay = 0.9;
    int count = 0;
    for (const SharerOptions& options : {options_for(Exchange::automatic), decaying, nd4j}) {
      const fs::path folder = root / concat(++count);
      SCOPED_TRACE(folder);
      Account account;
      on_first_rank(*transport, [&] { carry_on_threads(4, 4, folder, options, 0, account); });
      for (Doubles* vector : {&account.undelivered, &account.residual}) {
        *vector = comm::gather_records(*transport, *vector);
        vector->resize(model_elements);
      }
      carry_on(transport, stream, folder, options, 3, account);
      on_first_rank(*transport, [&] { carry_on_threads(6, 6, folder, options, 6, account); });
    }
  });
}

TEST_P(Resume, TheDenseExchangeSavesWhatItStillOwes) {
  in_folder([](Peer transport, Stream stream, const fs::path& folder) {
    Job rounding(transport, stream, options_for(Exchange::gather));
    rounding.run(0, 2);
    rounding.sharer.save(folder, {}, stream);
    const Doubles owed = rounding.mean(Owed::residual);
    ASSERT_GT(norm(owed), 0);

    Job between(transport, stream, options_for(Exchange::dense));
    EXPECT_TRUE(between.sharer.load(folder, stream));
    between.sharer.save(folder, {}, stream);
    Job last(transport, stream, options_for(Exchange::dense));
    EXPECT_TRUE(last.sharer.load(folder, stream));
    EXPECT_LT(distance(last.average(Floats(model_elements)), owed), 1e-6 * norm(owed));
    EXPECT_EQ(norm(last.average(Floats(model_elements))), 0);
  });
}

TEST_P(Resume, AveragesWhatTheResidualsAreWorthAtTheirUsualFactors) {
  in_folder([](Peer transport, Stream stream, const fs::path& folder) {
    // The last rank has the largest factors, and of several ranks the first knows none for "a".
    const auto factors_of = [&](int rank) {
      const auto step = static_cast<float>(rank + 1);
      return Floats{rank == 0 && ranks() > 1 ? 0 : step / 16, 0, 0.5F, step * step / 64};
    };
    const Floats own = factors_of(transport->rank());
    const Floats common = factors_of(ranks() - 1);
    SharerOptions options = options_for(Exchange::gather);
    options.decay = 0.9;
    Job first(transport, stream, options);
    Floats reported = own;
    std::ranges::replace(reported, 0.0F, NAN);
    first.run(0, 1);
    const Buffer factors = upload(reported, transport->device());
    first.sharer.applied(factors.view(), stream);
    first.sharer.save(folder, {}, stream);
    EXPECT_EQ(first.sharer.usual_factors(stream), own);

    Job second(transport, stream, options_for(Exchange::sharded), {model.rbegin(), model.rend()});
    const std::optional<Resumed> found = second.sharer.load(folder, stream);
    EXPECT_TRUE(found && !found->exact);
    EXPECT_EQ(second.sharer.usual_factors(stream), Floats(common.rbegin(), common.rend()));
    Floats weights;
    for (std::size_t index = 0; index < model.size(); ++index)
      weights.insert(weights.end(), model[index].elements, own[index] > 0 ? own[index] / common[index] : 1);
    for (const Owed vector : {Owed::residual, Owed::dropped}) {
      const Doubles expected = first.mean(vector, weights);
      EXPECT_LE(distance(second.mean(vector), expected), 1e-6 * norm(expected));
    }
  });
}

TEST(ResumeOnNodes, TwoLevelsAreBitExact) {
  const TemporaryFolder folder;
  on_threads(6, [&](Peer transport, Stream stream) {
    for (const int per_node : {2, 3}) {
      SharerOptions options = options_for(Exchange::two_level, transport->rank() / per_node);
      EXPECT_EQ(Sharer(transport, model, options).route().exchange, Exchange::two_level);
      expect_exact_resume(transport, stream, folder.path, options, false);
      expect_exact_resume(transport, stream, folder.path, options, true);
      options.rollback = true;
      expect_exact_resume(transport, stream, folder.path, options, true);
    }
  });
}

TEST(ResumeOnNodes, AChainOfLayoutsConserves) {
  struct Layout {
    int ranks;
    int per_node;
    Exchange exchange;
  };
  const TemporaryFolder folder;
  Account account;
  int step = 0;
  for (const auto& [ranks, per_node, exchange] : {Layout{6, 2, Exchange::two_level},
                                                  {6, 3, Exchange::two_level},
                                                  {6, 3, Exchange::sharded},
                                                  {4, 2, Exchange::two_level},
                                                  {3, 1, Exchange::gather},
                                                  {1, 1, Exchange::automatic},
                                                  {2, 2, Exchange::sharded},
                                                  {2, 2, Exchange::dense}}) {
    SCOPED_TRACE(concat("from step ", step));
    carry_on_threads(ranks, per_node, folder.path, options_for(exchange), step, account);
    step += 3;
  }
}

}  // namespace
}  // namespace gradwire::test
