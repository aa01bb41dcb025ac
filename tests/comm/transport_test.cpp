#include "support/ranks.hpp"

namespace gradwire::test {
namespace {

using Transports = RanksTest;

TEST_P(Transports, DescribeThemselves) {
  on_ranks([](const std::shared_ptr<Transport>& transport, Stream /*stream*/) {
    EXPECT_EQ(transport->name(), GetParam().transport);
    EXPECT_EQ(transport->size(), ranks());
    EXPECT_EQ(transport->device(), device());
  });
}

GRADWIRE_ON_ALL_TRANSPORTS(Transports);

}  // namespace
}  // namespace gradwire::test
