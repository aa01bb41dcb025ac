#include "support/devices.hpp"

namespace gradwire::test {
namespace {

using Buffers = DeviceTest;
using testing::ElementsAre;

TEST_P(Buffers, ASliceKeepsTheMemoryAlive) {
  const Buffer part = upload<float>({1, 2, 3, 4}, device()).slice(1, 2);
  const Buffer other = upload<float>({9, 9, 9, 9}, device());
  EXPECT_THAT(download(part.view(), stream()), ElementsAre(2, 3));
}

TEST_P(Buffers, ZeroTouchesOnlyItsView) {
  const Buffer buffer = upload<float>({1, 2, 3, 4}, device());
  zero(buffer.view().slice(1, 2), stream());
  EXPECT_THAT(download(buffer.view(), stream()), ElementsAre(1, 0, 0, 4));
}

TEST_P(Buffers, AreAlignedAndCounted) {
  const std::int64_t before = buffer_allocations();
  const Buffer buffer = Buffer::zeros(device(), DType::uint8, 3);
  const Buffer empty(device(), DType::float32, 0);
  EXPECT_EQ(buffer_allocations(), before + 1);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.view().data) % Buffer::alignment, 0);
  EXPECT_THAT(download<std::uint8_t>(buffer.view(), stream()), ElementsAre(0, 0, 0));
}

TEST_P(Buffers, ABorrowedOneKeepsItsOwnerAndFreesNothing) {
  auto owner = std::make_shared<Buffer>(upload<std::int16_t>({1, 2, 3}, device()));
  const std::weak_ptr<Buffer> watched = owner;
  static_cast<void>(Buffer::borrowed(owner->view()));
  Buffer part = Buffer::borrowed(owner->view(), owner).slice(1, 2);
  owner.reset();
  EXPECT_THAT(download<std::int16_t>(part.view(), stream()), ElementsAre(2, 3));
  EXPECT_FALSE(watched.expired());
  part = {};
  EXPECT_TRUE(watched.expired());
  EXPECT_THAT([] { return Buffer::borrowed({nullptr, 1}); }, fails_with(ErrorCode::invalid_argument, "null"));
}

TEST_P(Buffers, TheDeviceCanAddressOneOnTheHost) {
  const Buffer on_host = Buffer::on_host(device(), DType::float64, 2);
  ASSERT_EQ(on_host.view().device, Device::cpu());
  auto* values = on_host.view().as<double>();
  convert(upload<float>({1, 2}, device()).view(), view_of(values, 2, device()), stream());
  synchronize(device(), stream());
  EXPECT_THAT(std::vector(values, values + 2), ElementsAre(1, 2));
}

TEST_P(Buffers, BadRequestsNameTheCause) {
  const Buffer buffer(device(), DType::float32, 4);
  constexpr auto invalid = ErrorCode::invalid_argument;
  EXPECT_THAT([&] { return buffer.slice(3, 2); }, fails_with(invalid, "outside a view of 4"));
  EXPECT_THAT([&] { return buffer.view().as<double>(); }, fails_with(invalid, "float64"));
  EXPECT_THAT([&] { copy(buffer.view(), buffer.view().slice(0, 3), stream()); }, fails_with(invalid, "to 3"));
  EXPECT_THAT([&] { return Buffer(device(), DType::float32, -1); }, fails_with(invalid, "-1"));
  EXPECT_THAT([&] { return Buffer(device(), DType::float64, INT64_MAX / 4); },
              fails_with(invalid, "float64"));
}

GRADWIRE_ON_ALL_DEVICES(Buffers);

}  // namespace
}  // namespace gradwire::test
