#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "gradwire/buffer.hpp"
#include "gradwire/error.hpp"

namespace gradwire {
// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest looks for this name.
inline void PrintTo(const Device& device, std::ostream* out) { *out << name_of(device); }
}  // namespace gradwire

namespace gradwire::test {

/// One test body for both back ends, on a non-blocking stream. Skips when the device is missing.
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (device().is_cuda() && cuda_info().gpus.empty()) GTEST_SKIP() << cuda_info().why_unavailable;
    stream_.emplace(device());
  }
  [[nodiscard]] static Device device() { return GetParam(); }
  [[nodiscard]] Stream stream() const { return stream_ ? stream_->get() : nullptr; }

 private:
  std::optional<OwnedStream> stream_;
};

inline std::string device_label(const testing::TestParamInfo<Device>& info) {
  return info.param.is_cuda() ? "cuda" : "cpu";
}

#define GRADWIRE_ON_ALL_DEVICES(Suite)                                                                    \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(gradwire::Device::cpu(), gradwire::Device::cuda()), \
                           gradwire::test::device_label)

template <class T>
Buffer upload(const std::vector<T>& values, Device device) {
  return Buffer::copy_of(view_of(values), device);
}

/// The view's elements, after the work on `stream`.
template <class T = float>
std::vector<T> download(ConstView view, Stream stream) {
  std::vector<T> values(static_cast<std::size_t>(view.size));
  copy(view, view_of(values), stream);
  synchronize(view.device, stream);
  return values;
}

/// For EXPECT_THAT(callable, fails_with(code, "part of the text")).
inline auto fails_with(ErrorCode code, const std::string& text) {
  return testing::Throws<Error>(testing::AllOf(testing::Property(&Error::code, code),
                                               testing::Property(&Error::what, testing::HasSubstr(text))));
}

}  // namespace gradwire::test
