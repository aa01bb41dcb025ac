#pragma once

#include "core/floats.hpp"
#include "gradwire/codec.hpp"
#include "support/devices.hpp"
#include "support/gradients.hpp"
#include "support/same_bits.hpp"

namespace gradwire::test {

using Bytes = std::vector<std::uint8_t>;
using Floats = std::vector<float>;

/// A codec that takes and gives host vectors, with all its tensors end to end. Each tensor lies `skew`
/// elements into an allocation of its own, between bytes that must not change.
class CodecRig {
 public:
  CodecRig(Device device, Stream stream, const std::vector<TensorSpec>& tensors, const CodecOptions& options,
           int skew = 0);
  /// One float32 tensor.
  CodecRig(Device device, Stream stream, std::int64_t elements, const CodecOptions& options = {})
      : CodecRig(device, stream, {{"weight", elements}}, options) {}

  /// Rounds the gradient to each tensor's type first.
  Bytes encode(const Floats& gradient);
  Floats decode(const Bytes& messages, float scale = 1);
  Floats round_trip(const Floats& gradient) { return decode(encode(gradient)); }
  Floats residual();
  Floats dropped();
  CodecStats stats() { return codec.stats(stream_); }

  Codec codec;

 private:
  Device device_;
  Stream stream_;
  int skew_;
  std::vector<Buffer> buffers_;
  std::vector<View> views_;
};

}  // namespace gradwire::test
