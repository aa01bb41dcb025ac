#include "encode/codec_rig.hpp"

namespace gradwire::test {
namespace {

constexpr int fence_elements = 8;
constexpr std::uint8_t fence_byte = 0x5A;
constexpr std::int64_t message_fence = 16;

template <class Part>
Floats join(std::size_t count, Stream stream, Part part) {
  Floats all;
  for (std::size_t index = 0; index < count; ++index) {
    const Floats values = download(part(index), stream);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

void expect_fence(std::span<const std::uint8_t> bytes) {
  EXPECT_EQ(std::ranges::count(bytes, fence_byte), bytes.size()) << "written out of bounds";
}

}  // namespace

CodecRig::CodecRig(Device device, Stream stream, const std::vector<TensorSpec>& tensors,
                   const CodecOptions& options, int skew)
    : codec(device, tensors, options), device_(device), stream_(stream), skew_(skew) {
  for (const TensorSpec& tensor : tensors) {
    const std::size_t size = size_of(tensor.dtype);
    buffers_.push_back(upload(Bytes((skew + tensor.elements + fence_elements) * size, fence_byte), device));
    views_.push_back(
        {buffers_.back().view().as<std::uint8_t>() + (skew * size), tensor.elements, tensor.dtype, device});
  }
}

Bytes CodecRig::encode(const Floats& gradient) {
  auto next = gradient.begin();
  for (const View& view : views_) {
    with_gradient_type(view.dtype, [&]<class T>(T /*type*/) {
      std::vector<T> values(view.size);
      for (T& value : values) value = narrow<T>(*next++);
      copy(view_of(values), view, stream_);
      synchronize(device_, stream_);
    });
  }
  const std::int64_t size = codec.message_bytes();
  const Buffer message = upload(Bytes(size + message_fence, fence_byte), device_);
  codec.encode(std::vector<ConstView>(views_.begin(), views_.end()), message.view().slice(0, size), stream_);
  Bytes bytes = download<std::uint8_t>(message.view(), stream_);
  expect_fence(std::span(bytes).last(message_fence));
  bytes.resize(size);
  return bytes;
}

Floats CodecRig::decode(const Bytes& messages, float scale) {
  const Buffer on_device = upload(messages, device_);
  codec.decode(on_device.view(), views_, scale, stream_);
  Floats all;
  for (std::size_t index = 0; index < views_.size(); ++index) {
    const Bytes bytes = download<std::uint8_t>(buffers_[index].view(), stream_);
    with_gradient_type(views_[index].dtype, [&]<class T>(T /*type*/) {
      expect_fence(std::span(bytes).first(skew_ * sizeof(T)));
      expect_fence(std::span(bytes).last(fence_elements * sizeof(T)));
      for (const T value : std::span(reinterpret_cast<const T*>(bytes.data()) + skew_, views_[index].size)) {
        all.push_back(widen(value));
      }
    });
  }
  codec.check();
  return all;
}

Floats CodecRig::residual() {
  return join(views_.size(), stream_, [&](std::size_t index) { return codec.residual(index); });
}

Floats CodecRig::dropped() {
  return join(views_.size(), stream_, [&](std::size_t index) { return codec.dropped(index); });
}

}  // namespace gradwire::test
