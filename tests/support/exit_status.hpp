#pragma once

#include <fnmatch.h>
#include <gtest/gtest.h>

#include <iostream>
#include <sstream>
#include <string>

namespace gradwire::test {

/// The status that CTest reports as "skipped".
inline constexpr int skipped_status = 77;

/// Whether a case that the whole filter selects matches this pattern of it.
inline bool selects_a_case(const std::string& pattern) {
  const testing::UnitTest& program = *testing::UnitTest::GetInstance();
  for (int i = 0; i < program.total_test_suite_count(); ++i) {
    const testing::TestSuite& suite = *program.GetTestSuite(i);
    for (int j = 0; j < suite.total_test_count(); ++j) {
      const testing::TestInfo& test = *suite.GetTestInfo(j);
      const std::string name = std::string(suite.name()) + '.' + test.name();
      if (test.should_run() && fnmatch(pattern.c_str(), name.c_str(), 0) == 0) return true;
    }
  }
  return false;
}

/// Turns the result of RUN_ALL_TESTS into an exit status. Each positive pattern of the filter must select a
/// case, so that renaming a suite cannot turn it off. A run in which every case skipped is not a pass.
inline int exit_status(int result) {
  const std::string filter = GTEST_FLAG_GET(filter);
  const std::string positive = filter.substr(0, filter.find('-'));
  std::istringstream patterns(positive.empty() ? "*" : positive);
  for (std::string pattern; std::getline(patterns, pattern, ':');) {
    if (selects_a_case(pattern)) continue;
    std::cerr << "'" << pattern << "' selects no test in the filter '" << filter << "'\n";
    result = 1;
  }
  if (result != 0) return result;
  return testing::UnitTest::GetInstance()->successful_test_count() == 0 ? skipped_status : 0;
}

}  // namespace gradwire::test
