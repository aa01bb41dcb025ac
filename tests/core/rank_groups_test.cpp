#include "core/rank_groups.hpp"

#include <gtest/gtest.h>

namespace gradwire::test {
namespace {

TEST(RankGroups, FollowTheirFirstRanksAndNameRuns) {
  EXPECT_EQ(describe_groups(group_ranks(std::vector{7, 7, 7, 2, 7, 5, 5})),
            "7 on ranks 0-2, 4; 2 on rank 3; 5 on ranks 5-6");
  EXPECT_TRUE(group_ranks(std::vector<std::string>{}).empty());
}

TEST(ListRanks, SortsAndCutsShort) {
  EXPECT_EQ(list_ranks({4, 4}), "rank 4");
  EXPECT_EQ(list_ranks({7, 0, 7, 3}), "ranks 0, 3 and 7");
  EXPECT_EQ(list_ranks({0, 1, 2, 3, 4, 5, 6, 7, 8, 9}), "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 2 more");
}

}  // namespace
}  // namespace gradwire::test
