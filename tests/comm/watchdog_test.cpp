#include "comm/nccl/watchdog.hpp"

#include <gtest/gtest.h>

#include <atomic>

#include "core/deadline.hpp"
#include "support/ranks.hpp"

namespace gradwire::test {
namespace {

constexpr Seconds timeout{10};

TEST(OverdueRule, APauseDoesNotCountAgainstTheNextCollective) {
  comm::OverdueRule rule(timeout);
  EXPECT_FALSE(rule.is_overdue({4, 4}, Seconds(100)));
  EXPECT_FALSE(rule.is_overdue({4, 4}, Seconds(200)));
  EXPECT_FALSE(rule.is_overdue({5, 4}, Seconds(300)));
  EXPECT_FALSE(rule.is_overdue({5, 4}, Seconds(310)));
  EXPECT_TRUE(rule.is_overdue({5, 4}, Seconds(311)));
}

TEST(OverdueRule, ALongQueueIsNoAlarmWhileItMoves) {
  comm::OverdueRule rule(timeout);
  for (std::uint32_t step = 0; step < 20; ++step) {
    const std::uint32_t ended = step - 10;  // It wraps around.
    EXPECT_FALSE(rule.is_overdue({ended + 1, ended}, Seconds(9 * step)));
    EXPECT_FALSE(rule.is_overdue({ended + 1, ended}, Seconds((9 * step) + 8)));
  }
}

TEST(OverdueRule, CollectivesOnOtherStreamsDoNotPutOffTheDeadline) {
  comm::OverdueRule rule(timeout);
  EXPECT_FALSE(rule.is_overdue({1, 0}, Seconds(0)));
  EXPECT_FALSE(rule.is_overdue({2, 0}, Seconds(9)));
  EXPECT_TRUE(rule.is_overdue({3, 0}, Seconds(11)));
}

TEST(Watchdog, ReportsWithoutBeingAsked) {
  std::atomic<std::uint32_t> begun = 0;
  std::atomic<int> calm_reports = 0;
  std::atomic<int> alarms = 0;
  const comm::Watchdog watchdog(
      Seconds(0.001), [&] { return comm::CollectiveCounts{.begun = begun}; },
      [&](bool overdue) { ++(overdue ? alarms : calm_reports); });
  ASSERT_TRUE(poll_until(test_timeout, [&] { return calm_reports >= 2; }));
  EXPECT_EQ(alarms, 0);
  begun = 1;
  EXPECT_TRUE(poll_until(test_timeout, [&] { return alarms > 0; }));
}

}  // namespace
}  // namespace gradwire::test
