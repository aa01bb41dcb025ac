#include "support/graph.hpp"
#include "encode/nd4j/rig.hpp"

namespace gradwire::nd4j::test {
namespace {

using Nd4jGraph = DeviceTest;

TEST_P(Nd4jGraph, ReplaysEncodeAndDecodeOnNewData) {
  constexpr int size = 50'001;
  constexpr DType dtype = DType::float32;
  const EncodeOptions list_options{.relative = 0.75, .limit = 400};
  const EncodeOptions bitmap_options{Format::bitmap, 1.5};
  Codec codec(device(), size);
  Reals residual(size);
  Reals sums(size);
  const Guarded values(device(), dtype, residual);
  const Guarded gradient(device(), dtype, residual);
  const Guarded target(device(), dtype, sums);
  const Buffer list(device(), DType::int32, max_message_words(Format::threshold, size, list_options.limit));
  const Buffer bitmap(device(), DType::int32, max_message_words(Format::bitmap, size));
  const ConstView messages[] = {list.view(), bitmap.view()};

  const gradwire::test::Graph graph(stream(), cudaStreamCaptureModeThreadLocal, [&] {
    codec.encode(values.view(), std::nullopt, bitmap.view(), bitmap_options, stream());
    codec.encode(values.view(), gradient.view(), list.view(), list_options, stream());
    codec.decode(messages, target.view(), {.scale = 0.5}, stream());
  });

  for (int step = 0; step < 4; ++step) {
    // The peak rises and falls, so one left over from an earlier step would show.
    Reals fresh = sample(dtype, size, 1, step);
    for (double& value : fresh) value = std::abs(value) < 10 ? value : 0;
    fresh[7] = step % 2 == 0 ? 16 : -16;
    const Guarded next(device(), dtype, fresh);
    copy(next.view(), gradient.view(), stream());
    graph.replay();

    const Encoded first = reference_encode(dtype, residual, {}, bitmap_options);
    const Encoded second = reference_encode(dtype, first.residual, fresh, list_options);
    residual = second.residual;
    sums = reference_decode(dtype, sums, {second.message, first.message}, 0.5);
    EXPECT_EQ(codec.counts(stream()).found, second.found);
    EXPECT_TRUE(same(values.read(stream()), residual));
    EXPECT_TRUE(same(target.read(stream()), sums));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Nd4jGraph, testing::Values(Device::cuda()), gradwire::test::device_label);

}  // namespace
}  // namespace gradwire::nd4j::test
