#include <cmath>

#include "share/nd4j/policy.hpp"
#include "support/devices.hpp"

namespace gradwire::test {
namespace {

using nd4j::Format;
using testing::FieldsAre;

Nd4jPolicy::Message take_step(Nd4jPolicy& policy, std::int64_t hits, std::int64_t half_hits = 0) {
  const Nd4jPolicy::Message message = policy.choose(hits, half_hits);
  policy.advance(message);
  return message;
}

TEST(Nd4jPolicies, SwitchFormatsWhereNd4jDoes) {
  // A bitmap has 105 words. It is left under 52 entries, and a list must have under 100 words.
  Nd4jPolicy policy({}, 1600);
  EXPECT_THAT(take_step(policy, 50, 2), FieldsAre(Format::bitmap, 105, 52));
  EXPECT_THAT(take_step(policy, 50, 1), FieldsAre(Format::bitmap, 105, 51));
  EXPECT_THAT(take_step(policy, 95, 900), FieldsAre(Format::threshold, 99, 95));
  EXPECT_THAT(take_step(policy, 0, 900), FieldsAre(Format::threshold, 0, 0));
  EXPECT_THAT(take_step(policy, 1), FieldsAre(Format::threshold, 5, 1));
  EXPECT_THAT(take_step(policy, 96), FieldsAre(Format::bitmap, 105, 96));
  EXPECT_THAT(take_step(policy, 0), FieldsAre(Format::bitmap, 105, 0));
}

TEST(Nd4jPolicies, MoveTheThresholdByTheLastSparsity) {
  const auto thresholds = [](ThresholdPolicy kind) {
    Nd4jPolicy policy({.policy = kind, .threshold = 1, .factor = 0.5}, 100'000);
    std::vector<float> found{policy.threshold()};
    // A first bitmap; then lists of 9, 10, 100, 1,000 and 1,001 words; nothing; and a bitmap.
    for (const int hits : {0, 5, 6, 96, 996, 997, 0, 50'000}) {
      take_step(policy, hits);
      found.push_back(policy.threshold());
    }
    return found;
  };
  EXPECT_THAT(thresholds(ThresholdPolicy::fixed), testing::Each(1));
  EXPECT_THAT(thresholds(ThresholdPolicy::adaptive), testing::ElementsAre(1, 2, 1, 1, 1, 1, 2, 1, 2));
  EXPECT_THAT(thresholds(ThresholdPolicy::target_sparsity),
              testing::ElementsAre(1, 2, 1, 0.5, 0.5, 1, 2, 1, 2));
}

TEST(Nd4jPolicies, DoubleTheThresholdInTwentyStepsAndKeepItInRange) {
  Nd4jPolicy policy({}, 1000);
  for (int step = 0; step < 20; ++step) take_step(policy, 1000);
  EXPECT_FLOAT_EQ(policy.threshold(), 2e-4F);
  for (int step = 0; step < 5000; ++step) take_step(policy, 1000);
  EXPECT_EQ(policy.threshold(), 1e30F);
  for (int step = 0; step < 5000; ++step) take_step(policy, 0);
  EXPECT_EQ(policy.threshold(), 1e-30F);
}

TEST(Nd4jPolicies, ClipAtPositiveMultiplesOfThePeriod) {
  Nd4jPolicy policy(
      {.policy = ThresholdPolicy::fixed, .threshold = 0.5, .clip_multiple = 3, .clip_period = 2}, 9);
  for (const float bound : {INFINITY, INFINITY, 1.5F, INFINITY, 1.5F}) {
    EXPECT_EQ(policy.clip_bound(), bound);
    take_step(policy, 1);
  }
}

TEST(Nd4jPolicies, RefuseOptionsOutOfRange) {
  const auto expect_refusal = [](const Nd4jOptions& options, const std::string& cause) {
    EXPECT_THAT([&] { return Nd4jPolicy(options, 100); }, fails_with(ErrorCode::invalid_argument, cause));
  };
  for (const double bad : {0.0, -1.0, std::nan(""), HUGE_VAL}) {
    expect_refusal({.threshold = bad}, "threshold must");
    expect_refusal({.min_sparsity = bad}, "min_sparsity must");
    expect_refusal({.max_sparsity = bad}, "max_sparsity must");
    expect_refusal({.target_sparsity = bad}, "target_sparsity must");
    expect_refusal({.factor = bad}, "factor must");
    expect_refusal({.clip_multiple = bad}, "clip_multiple must");
  }
  expect_refusal({.min_sparsity = 0.02}, "at most max_sparsity");
  expect_refusal({.target_sparsity = 0.0625}, "under 1/16");
  expect_refusal({.factor = 1}, "factor must");
  expect_refusal({.clip_period = -1}, "clip_period must");
}

}  // namespace
}  // namespace gradwire::test
