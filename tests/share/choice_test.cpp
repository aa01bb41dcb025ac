// The choice of bits, on the timings of a made-up job.

#include "share/budget/choice.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "gradwire/sharer.hpp"

namespace gradwire::test {
namespace {

using budget::Chooser;
using budget::StepTiming;

/// Two ranks. The gradients come evenly during the backward pass, and the link sends them in their order.
struct Job {
  double gbit = 10;
  double elements = 1e8;
  double forward = 0.05;
  double backward = 0.1;
  double codec = 0.002;   ///< It takes the device from the backward pass.
  double contention = 0;  ///< So does this share of the link's time.
  double jitter = 0;      ///< The backward pass varies by this share.

  [[nodiscard]] double bytes_at(double bits) const { return elements * std::min(bits, 32.0) / 8; }
  [[nodiscard]] double seconds_per_byte() const { return 8e-9 / gbit; }

  [[nodiscard]] StepTiming step(double bits, double luck = 0) const {
    const double link = bytes_at(bits) * seconds_per_byte();
    const double own = bits == dense_bits ? 0 : codec;
    const double overlap = backward > 0 ? (backward * (1 + (jitter * luck))) + own + (contention * link) : 0;
    const double exposed = std::max(link - overlap, 0.0) + (backward > 0 ? 0 : own);
    return {forward + overlap + exposed, overlap, exposed, own, link};
  }
};

struct Observed {
  explicit Observed(double least_bits = 1, bool allows_dense = true)
      : chooser(least_bits, allows_dense, 0.03) {}

  void look(const Job& job) {
    std::vector<StepTiming> steps(5);
    for (StepTiming& step : steps)
      step = job.step(chooser.bits(), std::uniform_real_distribution(-1.0, 1.0)(random));
    if (chooser.measuring()) tried.push_back(chooser.bits());
    chooser.observe(
        steps, {[&](double bits) { return job.bytes_at(bits); }, [&] { return job.seconds_per_byte(); }});
  }

  double choose(const Job& job) {
    for (int trial = 0; trial < 12 && chooser.measuring(); ++trial) look(job);
    EXPECT_FALSE(chooser.measuring());
    return chooser.bits();
  }

  Chooser chooser;
  std::vector<double> tried;
  std::mt19937 random{1};
};

TEST(Choices, AreTheMostBitsThatTheBackwardPassHides) {
  // In its 0.1 s, a link of 1 Gbit/s carries 1 bit for each element.
  const std::map<double, double> bits_by_gbit{{0.1, 1}, {1.2, 1}, {2.5, 2},        {5, 4},
                                              {10, 8},  {25, 8},  {40, dense_bits}};
  for (const auto& [gbit, bits] : bits_by_gbit) EXPECT_EQ(Observed().choose({.gbit = gbit}), bits) << gbit;
}

TEST(Choices, StayWithinTheSlackOfTheFastestBudget) {
  for (int link = 0; link < 26; ++link) {
    const double gbit = 0.1 * std::pow(1.5, link);
    for (const Job& job : {Job{.gbit = gbit}, Job{.gbit = gbit, .codec = 0.05},
                           Job{.gbit = gbit, .backward = 0}, Job{.gbit = gbit, .contention = 0.3}}) {
      double fastest = INFINITY;
      for (const double bits : {1.0, 2.0, 4.0, 8.0, dense_bits})
        fastest = std::min(fastest, job.step(bits).period);
      EXPECT_LE(job.step(Observed().choose(job)).period, 1.031 * fastest) << gbit;
    }
  }
}

TEST(Choices, CountTheCodecAsACost) {
  // Nothing is hidden. Dense takes 16 ms on the link, and 1 bit only 0.5 ms.
  EXPECT_EQ(Observed().choose({.gbit = 200, .forward = 0, .backward = 0, .codec = 0.002}), 1);
  EXPECT_EQ(Observed().choose({.gbit = 200, .forward = 0, .backward = 0, .codec = 0.02}), dense_bits);
  // Dense leaves 28 ms exposed, and the codec's time is hidden but taken from the backward pass.
  EXPECT_EQ(Observed().choose({.gbit = 25, .codec = 0.03}), dense_bits);
}

TEST(Choices, GoUnderOneBitOnlyWithALowerBoundAndAReason) {
  EXPECT_EQ(Observed(0.125).choose({.gbit = 0.3}), 0.25);
  EXPECT_EQ(Observed(0.2).choose({.gbit = 0.01}), 0.2);
  Observed fast(0.125);
  EXPECT_EQ(fast.choose({.gbit = 5}), 4);
  EXPECT_THAT(fast.tried, testing::Each(testing::Ge(1)));
  EXPECT_EQ(Observed(4).choose({.gbit = 1}), 4);
  EXPECT_EQ(Observed(1, false).choose({.gbit = 1000}), 8);
}

TEST(Choices, TryNoBudgetThatTheLinkRulesOut) {
  Observed slow;
  slow.choose({.gbit = 1});
  EXPECT_THAT(slow.tried, testing::ElementsAre(1));
  EXPECT_THAT(slow.chooser.reason(),
              testing::AllOf(testing::StartsWith("1 bit, "), testing::HasSubstr("1 Gbit/s"),
                             testing::HasSubstr("dense over 2138 ms")));
  Observed fast;
  fast.choose({.gbit = 100});
  EXPECT_THAT(fast.tried, testing::ElementsAre(1, dense_bits));
}

TEST(Choices, DoWithoutABudgetThatIsGivenUp) {
  const Job job{.gbit = 10};
  ASSERT_EQ(Observed().choose(job), 8);
  Observed observed;
  EXPECT_FALSE(observed.chooser.give_up());
  while (observed.chooser.bits() != 8) observed.look(job);
  EXPECT_TRUE(observed.chooser.give_up());
  EXPECT_EQ(observed.choose(job), 4);
  EXPECT_FALSE(observed.chooser.allows(8));
}

TEST(Choices, AreNotMisledByBatchesOfUnequalLength) {
  int dense = 0;
  for (unsigned seed = 0; seed < 100; ++seed) {
    Observed observed;
    observed.random.seed(seed);
    dense += observed.choose({.gbit = 100, .jitter = 0.3}) == dense_bits ? 1 : 0;
  }
  EXPECT_GE(dense, 97);
}

TEST(Choices, AreMadeAgainOnlyIfTheLinkChangesForGood) {
  const Job fast{.gbit = 100};
  const Job slow{.gbit = 2.5};
  Observed observed;
  ASSERT_EQ(observed.choose(fast), dense_bits);
  for (const Job& job : {slow, fast, slow, fast, Job{.gbit = 80}, Job{.gbit = 80}}) {
    observed.look(job);
    EXPECT_FALSE(observed.chooser.measuring());
  }
  // The steps' transfers are slow, but the link is not.
  for (int look = 0; look < 4; ++look) {
    observed.chooser.observe({slow.step(dense_bits)}, {nullptr, [&] { return fast.seconds_per_byte(); }});
    EXPECT_FALSE(observed.chooser.measuring());
  }
  observed.look(fast);
  observed.look(fast);
  for (const auto& [job, bits] : {std::pair{slow, 2.0}, {fast, dense_bits}}) {
    observed.look(job);
    observed.look(job);
    EXPECT_TRUE(observed.chooser.measuring());
    EXPECT_EQ(observed.choose(job), bits);
  }
}

}  // namespace
}  // namespace gradwire::test
