#include "support/graph.hpp"
#include "encode/codec_rig.hpp"

namespace gradwire::test {
namespace {

using Graphs = DeviceTest;

TEST_P(Graphs, ReplayAnEncodeAndADecodeAsTheCpuComputesThem) {
  constexpr int elements = 500'000;
  CodecRig on_cpu(Device::cpu(), nullptr, elements, {.bits = 0.25, .guard = true});
  Codec codec(device(), {{"weight", elements}}, {.bits = 0.25, .guard = true});
  const Buffer values(device(), DType::float32, elements);
  const Buffer message(device(), DType::uint8, codec.message_bytes());

  const Graph graph(stream(), cudaStreamCaptureModeThreadLocal, [&] {
    codec.encode(std::array<ConstView, 1>{values.view()}, message.view(), stream());
    codec.decode(message.view(), std::array{values.view()}, 1, stream());
  });

  GradientSource source(Pattern::gaussian, elements, 1);
  for (int step = 0; step < 12; ++step) {
    const Floats gradient = source.next(elements, step == 2 ? 1000 : 1);
    copy(view_of(gradient), values.view(), stream());
    graph.replay();
    EXPECT_TRUE(same_bits(download(values.view(), stream()), on_cpu.round_trip(gradient))) << "step " << step;
  }
  EXPECT_EQ(codec.stats(stream()).guard_clips, 1);
}

INSTANTIATE_TEST_SUITE_P(On, Graphs, testing::Values(Device::cuda()), device_label);

}  // namespace
}  // namespace gradwire::test
