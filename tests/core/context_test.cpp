#include <thread>

#include "core/cuda/context.hpp"
#include "core/cuda/runtime.hpp"
#include "core/streams.hpp"
#include "support/devices.hpp"
#include "support/graph.hpp"

// What the stand-in of tests/comm/contexts assumes of CUDA, on the real one.
namespace gradwire::test {
namespace {

using DeviceScope = DeviceTest;

TEST_P(DeviceScope, LeavesANewThreadWithoutAContext) {
  std::thread([] {
    static_cast<void>(cuda_info());
    EXPECT_EQ(gpu::current_context(), nullptr);
    {
      const gpu::DeviceScope scope(device());
      EXPECT_NE(gpu::current_context(), nullptr);
    }
    EXPECT_EQ(gpu::current_context(), nullptr);
    static_cast<void>(Buffer::zeros(device(), DType::float32, 8));
    EXPECT_EQ(gpu::current_context(), nullptr);
  }).join();
}

TEST_P(DeviceScope, IsLegalInACapture) {
  const Buffer data = upload<float>({1, 2}, device());
  const Graph graph(stream(), cudaStreamCaptureModeGlobal, [&] {
    gpu::Context own = gpu::current_context();
    gpu::set_context(nullptr);
    zero(data.view(), stream());
    EXPECT_TRUE(gpu::is_capturing(device(), stream()));
    gpu::set_context(own);
  });
  EXPECT_THAT(download(data.view(), stream()), testing::ElementsAre(1, 2));
  graph.replay();
  EXPECT_THAT(download(data.view(), stream()), testing::ElementsAre(0, 0));
}

INSTANTIATE_TEST_SUITE_P(On, DeviceScope, testing::Values(Device::cuda()), device_label);

}  // namespace
}  // namespace gradwire::test
