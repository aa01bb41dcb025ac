#include "arrays/thrust_user.hpp"
#include "support/devices.hpp"

namespace gradwire::test {
namespace {

using ThrustAllocators = DeviceTest;

TEST_P(ThrustAllocators, ServeVectorsAndTemporaries) {
  Workspace workspace(device(), WorkspaceOptions::fixed(1 << 20), nullptr);
  Workspace::Scope scope(workspace);
  EXPECT_EQ(sum_with_thrust(scope, 100000, 3), 300000);
  EXPECT_GE(workspace.stats().requests, 2);
  EXPECT_GT(workspace.stats().offset, 100000 * sizeof(int));
}

INSTANTIATE_TEST_SUITE_P(On, ThrustAllocators, testing::Values(Device::cuda()), device_label);

}  // namespace
}  // namespace gradwire::test
