// One case for each outcome. test_checks.py runs them under filters, and judges the exit status and the
// report.

#include <gtest/gtest.h>

namespace {

TEST(Outcome, Passes) { SUCCEED(); }
TEST(Outcome, Skips) { GTEST_SKIP() << "on purpose"; }
TEST(Outcome, Fails) { FAIL() << "on purpose"; }
TEST(Outcome, DISABLED_IsOff) { SUCCEED(); }

}  // namespace
