#pragma once

#include "encode/nd4j/reference.hpp"
#include "support/devices.hpp"

namespace gradwire::nd4j::test {

using gradwire::test::DeviceTest;
using gradwire::test::download;
using gradwire::test::fails_with;
using gradwire::test::upload;

/// Elements on a device, between guard bytes.
class Guarded {
 public:
  /// The view starts `shift` elements past an aligned address.
  Guarded(Device device, DType dtype, const Reals& values, int shift = 0);
  Guarded(Device device, const Message& message, int shift = 0);

  [[nodiscard]] View view() const { return view_; }

  /// The elements, after the work on `stream`. The test fails if a guard has changed.
  [[nodiscard]] Reals read(Stream stream) const;

 private:
  Buffer memory_;
  View view_;
};

/// A codec that takes and gives vectors on the host.
struct Rig {
  Rig(Device on, Stream in, std::int64_t largest, const CodecOptions& options = {})
      : device(on), stream(in), codec(on, largest, options) {}

  /// One rig for a GPU. For the CPU one with plain loops, and one with SIMD and threads.
  [[nodiscard]] static std::vector<Rig> all(Device device, Stream stream, std::int64_t largest);

  /// Also checks count and the counts, and that nothing is written past the message.
  [[nodiscard]] Encoded encode(const Reals& values, const EncodeOptions& options, const Reals& gradient = {});
  [[nodiscard]] Reals decode(const Reals& target, const std::vector<Message>& messages,
                             const DecodeOptions& options = {});

  Device device;
  Stream stream;
  Codec codec;
  DType dtype = DType::float32;
  std::optional<DType> gradient_type;
  int shift = 0;
  int gradient_shift = 0;
};

[[nodiscard]] testing::AssertionResult same(const Reals& found, const Reals& expected);
[[nodiscard]] testing::AssertionResult same(const Encoded& found, const Encoded& expected);

}  // namespace gradwire::nd4j::test
