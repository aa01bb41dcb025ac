#pragma once

#include <gtest/gtest.h>

namespace gradwire::test {

/// The status that CTest reports as "skipped".
inline constexpr int skipped_status = 77;

/// Turns the result of RUN_ALL_TESTS into an exit status: a run in which nothing passed is not a pass.
inline int exit_status(int result) {
  if (result != 0) return result;
  return testing::UnitTest::GetInstance()->successful_test_count() == 0 ? skipped_status : 0;
}

}  // namespace gradwire::test
