#include <numeric>

#include "core/floats.hpp"
#include "share/counting_transport.hpp"
#include "share/nd4j/sizes.hpp"
#include "share/sharer_rig.hpp"

namespace gradwire::test {
namespace {

using Nd4jSharers = RanksTest;
using testing::Each;

/// A sum at a fixed threshold, without clipping.
SharerOptions plain_sum(double threshold) {
  return {.nd4j = Nd4jOptions{
              .policy = ThresholdPolicy::fixed, .threshold = threshold, .clip_period = 0, .sum = true}};
}

/// The first message is always a bitmap, and an empty one ends that.
void leave_bitmap_mode(SharerRig& rig) {
  Floats zeros(rig.buffer.size());
  rig.average(zeros);
}

/// `hits` ones, from `first` on.
Floats ones(std::int64_t elements, std::int64_t first, std::int64_t hits) {
  Floats values(elements);
  std::fill_n(values.begin() + first, hits, 1.0F);
  return values;
}

TEST_P(Nd4jSharers, RanksWithNothingToSendStillTakePart) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig rig(transport, stream, {{"weight", 1000}}, plain_sum(1));
    leave_bitmap_mode(rig);
    Floats values(1000, 0.1F);
    rig.average(values);
    EXPECT_THAT(values, Each(0));
    EXPECT_THAT(download(rig.sharer.residual("weight"), stream), Each(0.1F));

    values[7] = transport->rank() == 1 ? 0 : 1;
    rig.average(values);
    EXPECT_EQ(values[7], std::max(1, ranks() - 1));
    EXPECT_EQ(std::ranges::count(values, 0.0F), 999);
  });
}

TEST_P(Nd4jSharers, UnequalMessagesGiveTheSerialSumAndSendOnlyTheirWords) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::array hits{0, 7, 1, 33, 2};
    const auto counter = std::make_shared<CountingTransport>(transport);
    SharerRig rig(counter, stream, {{"first", 3}, {"none", 0}, {"rest", 997}}, plain_sum(1));
    leave_bitmap_mode(rig);
    Floats expected(1000);
    for (int rank = 0; rank < ranks(); ++rank) {
      std::ranges::transform(expected, ones(1000, rank, hits.at(rank)), expected.begin(), std::plus{});
    }
    const int mine = hits.at(transport->rank());
    Floats values = ones(1000, transport->rank(), mine);
    const std::int64_t before = rig.sharer.stats(stream).bytes_sent;
    rig.average(values);
    EXPECT_EQ(values, expected);
    EXPECT_EQ(rig.sharer.stats(stream).bytes_sent - before,
              (ranks() - 1) * (16 + (mine == 0 ? 0 : 16 + (4 * mine))));
  });
}

TEST_P(Nd4jSharers, EachThresholdTravelsInItsMessageAndRanksAddInOrder) {
  on_ranks([](Peer transport, Stream stream) {
    // The second sum depends on the order of addition.
    for (const Floats& terms : {Floats{0.5, 0.25, 2, 8, 4}, Floats{0x1p24, 1, -0x1p24, 4, 8}}) {
      const float mine = terms[transport->rank()];
      SharerRig rig(transport, stream, {{"weight", 1000}}, plain_sum(std::abs(mine)));
      for (const char* format : {"bitmap", "list"}) {
        Floats values(1000);
        values[0] = mine;
        rig.average(values);
        EXPECT_EQ(values[0], std::accumulate(terms.begin(), terms.begin() + ranks(), 0.0F)) << format;
      }
    }
  });
}

TEST_P(Nd4jSharers, AJumpInDensityChangesTheFormatAndLosesNothing) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr int elements = 16'000;
    constexpr int bitmap_words = 1005;
    const auto counter = std::make_shared<CountingTransport>(transport);
    SharerRig rig(counter, stream, {{"weight", elements}}, plain_sum(1));
    // Only rank 0 jumps, so formats differ within a step.
    const bool jumps = transport->rank() == 0;
    for (const int hits : {995, 996, 999, 1000, 1001, elements}) {
      leave_bitmap_mode(rig);
      Floats values = ones(elements, 0, jumps ? hits : 16);
      rig.average(values);
      const int words = hits == 995 ? 999 : bitmap_words;
      EXPECT_EQ(counter->last_used, jumps ? words : 20);
      Floats expected = ones(elements, 0, hits);
      std::fill_n(expected.begin(), 16, ranks());
      EXPECT_TRUE(values == expected) << hits;
      EXPECT_EQ(norm(download(rig.sharer.residual("weight"), stream)), 0);
    }
  });
}

TEST_P(Nd4jSharers, HalfStepsKeepTheBitmap) {
  on_ranks([](Peer transport, Stream stream) {
    for (const float value : {-0.5F, -0.4375F, 0.5F}) {
      SharerRig rig(transport, stream, {{"weight", 1000}}, plain_sum(1));
      Floats values(1000, value);
      rig.average(values);
      const bool sent = value == -0.5F;
      EXPECT_THAT(values, Each(sent ? -0.5 * ranks() : 0));
      leave_bitmap_mode(rig);
      const SharerStats stats = rig.sharer.stats(stream);
      EXPECT_EQ(stats.nd4j_bitmap_steps, sent ? 2 : 1);
      EXPECT_EQ(stats.codec.density, sent ? 0.5 : 0);
    }
  });
}

TEST_P(Nd4jSharers, SmallVectorsDoNotStall) {
  on_ranks([](Peer transport, Stream stream) {
    for (const int elements : {0, 1, 31, 32, 111}) {
      SharerRig rig(transport, stream, {{"bias", elements}}, plain_sum(1));
      leave_bitmap_mode(rig);
      for (const int hits : {std::min(elements, 1), elements}) {
        Floats values = ones(elements, 0, hits);
        rig.average(values);
        EXPECT_EQ(std::ranges::count(values, static_cast<float>(ranks())), hits) << elements;
      }
    }
  });
}

TEST_P(Nd4jSharers, ABacklogDrainsAStepAtATimeOrIsClippedAndCounted) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr float threshold = 0x1p-10;
    for (const int period : {0, 5}) {
      const Nd4jOptions nd4j{
          .policy = ThresholdPolicy::fixed, .threshold = threshold, .clip_period = period, .sum = true};
      SharerRig rig(transport, stream, {{"weight", 2}}, {.nd4j = nd4j, .track_dropped = true});
      float total = 0;
      for (int step = 0; step < 12; ++step) {
        Floats values = step == 0 ? Floats{1, -1} : Floats{0, 0};
        rig.average(values);
        EXPECT_EQ(values[1], -values[0]);
        total += values[0];
      }
      // Six steps leave before the first clip, which keeps five more.
      const float sent = (period == 0 ? 12 : 11) * threshold;
      const float owed = period == 0 ? 1 - sent : 0;
      const float lost = 1 - sent - owed;
      EXPECT_EQ(total, static_cast<float>(ranks()) * sent);
      EXPECT_EQ(download(rig.sharer.residual("weight"), stream), (Floats{owed, -owed}));
      EXPECT_EQ(download(rig.sharer.dropped("weight"), stream), (Floats{lost, -lost}));
      EXPECT_NEAR(rig.sharer.stats(stream).codec.dropped_norm, std::sqrt(2) * lost, 1e-6);
    }
  });
}

TEST_P(Nd4jSharers, TheThresholdFollowsWhatWasSentUntilListsSuffice) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr int elements = 20'000;
    const auto counter = std::make_shared<CountingTransport>(transport);
    SharerRig rig(counter, stream, {{"weight", elements}},
                  {.nd4j = Nd4jOptions{.threshold = 2, .factor = 0.8}});
    GradientSource source(Pattern::gaussian, elements, transport->rank());
    double threshold = 2;
    for (int step = 0; step < 30; ++step) {
      Floats values = source.next(elements);
      rig.average(values);
      if (counter->last_used > elements / 100) threshold /= 0.8;
      if (counter->last_used < elements / 10'000) threshold *= 0.8;
      EXPECT_NEAR(rig.sharer.stats(stream).nd4j_threshold, threshold, 1e-5);
      EXPECT_TRUE(step < 20 || counter->last_used < elements / 50) << counter->last_used;
    }
  });
}

TEST_P(Nd4jSharers, AStepThatIsNotFiniteLeavesNoTrace) {
  on_ranks([](Peer transport, Stream stream) {
    const SharerOptions options{.nd4j = Nd4jOptions{.threshold = 2}};
    SharerRig calm(transport, stream, {{"weight", 3000}}, options);
    SharerRig troubled(transport, stream, {{"weight", 3000}}, options);
    GradientSource source(Pattern::gaussian, 3000, transport->rank());
    for (const float bad : {INFINITY, NAN, -0x1p127F}) {
      Floats spoiled = source.next(3000, 1e20F);
      if (transport->rank() == ranks() - 1) spoiled.back() = bad;
      troubled.average(spoiled);
      EXPECT_THAT(spoiled, Each(testing::IsNan()));

      Floats first = source.next(3000);
      Floats second = first;
      calm.average(first);
      troubled.average(second);
      EXPECT_GT(norm(first), 0);
      EXPECT_TRUE(first == second);
    }
  });
}

TEST_P(Nd4jSharers, SixteenBitGradientsHaveAFloat32Residual) {
  on_ranks([](Peer transport, Stream stream) {
    Sharer sharer(transport, {{"half", 1, DType::float16}, {"brain", 1, DType::bfloat16}},
                  {.nd4j = Nd4jOptions{.policy = ThresholdPolicy::fixed, .threshold = 0x1p15}});
    const Buffer half = upload(std::vector{narrow<Float16>(60'000)}, device());
    const Buffer brain = upload(std::vector{narrow<BFloat16>(0x1p14)}, device());
    sharer.average(std::array{half.view(), brain.view()}, stream);
    EXPECT_EQ(widen(download<Float16>(half.view(), stream)[0]), 0x1p15);
    const std::vector small{narrow<BFloat16>(1)};
    copy(view_of(small), brain.view(), stream);
    sharer.average(std::array{half.view(), brain.view()}, stream);
    EXPECT_EQ(download(sharer.residual("brain"), stream), Floats{0x1p14 + 1});
  });
}

TEST_P(Nd4jSharers, AnImpossibleAnnouncementIsRefusedAndChangesNothing) {
  on_ranks([](Peer transport, Stream stream) {
    const auto damaged = std::make_shared<CountingTransport>(transport);
    SharerRig rig(damaged, stream, {{"weight", 1600}}, plain_sum(1));
    Floats values(1600, 1.5F);
    const auto expect_refusal = [&](Announcement last, ErrorCode code, const std::string& cause) {
      damaged->damage_host_data = [&](View data) {
        static_cast<Announcement*>(data.data)[ranks() - 1] = last;
      };
      EXPECT_THAT([&] { rig.average(values); }, fails_with(code, cause));
      EXPECT_EQ(download(rig.buffer.view(), stream), values);
      EXPECT_THAT(download(rig.sharer.residual("weight"), stream), Each(0));
    };
    for (const std::int64_t words : std::vector<std::int64_t>{-1, std::int64_t{1} << 62, 4, 100, 106}) {
      expect_refusal({words, 0, 1}, ErrorCode::bad_message,
                     "a message of " + std::to_string(words) + " words");
    }
    if (ranks() > 1) expect_refusal({105, 9, 1}, ErrorCode::mismatch, "is from step 9");
    damaged->damage_host_data = nullptr;
    rig.average(values);
    EXPECT_THAT(values, Each(ranks()));
  });
}

TEST_P(Nd4jSharers, ABucketMustHoldAllTensorsAndThenEqualsAverage) {
  on_ranks([](Peer transport, Stream stream) {
    SharerRig whole(transport, stream, {{"weight", 3000}, {"bias", 3}}, nd4j_way);
    SharerRig grouped(transport, stream, whole.tensors, nd4j_way);
    for (const Grouping& grouping : {Grouping{{0}}, Grouping{{1, 0}}}) {
      EXPECT_THAT([&] { grouped.group(grouping); }, fails_with(ErrorCode::invalid_argument, "all tensors"));
    }
    grouped.group({{0, 1}});
    Gradients source(Pattern::gaussian, *transport);
    for (int step = 0; step < 3; ++step) {
      const Floats values = source.next(whole.size());
      EXPECT_TRUE(same_bits(grouped.result_of(values), whole.result_of(values)));
    }
  });
}

TEST_P(Nd4jSharers, NativeSettingsAndLongVectorsAreRefused) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    const auto expect_refusal = [&](SharerOptions options, std::int64_t elements, const std::string& cause) {
      options.nd4j.emplace();
      EXPECT_THAT([&] { return Sharer(transport, {{"first", elements}, {"second", elements}}, options); },
                  fails_with(ErrorCode::invalid_argument, cause));
    };
    expect_refusal({.bits = 2}, 1, "bits must keep its default");
    expect_refusal({.exchange = Exchange::dense}, 1, "exchange must keep its default");
    expect_refusal({.decay = 0.5}, 1, "decay must keep its default");
    expect_refusal({}, 1 << 30, "2147483648");
  });
}

GRADWIRE_ON_ALL_TRANSPORTS(Nd4jSharers);

}  // namespace
}  // namespace gradwire::test
