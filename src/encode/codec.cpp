#include "gradwire/codec.hpp"

#include <cmath>
#include <limits>

#include "core/fail.hpp"
#include "encode/encoder_storage.hpp"
#include "encode/inspect.hpp"
#include "encode/message_coder.hpp"
#include "encode/tensors.hpp"
#include "gradwire/buffer.hpp"
#include "memory/checks.hpp"

namespace gradwire {
namespace {

using native::Word;

constexpr std::size_t message_alignment = 16;

const native::CodecMemory& with_residuals(native::EncoderStorage& storage) {
  storage.make_residuals();
  return storage.memory();
}

void check_message_memory(ConstView view, Device device) {
  if (view.dtype != DType::uint8) {
    fail(ErrorCode::invalid_argument, "a message is a view of uint8, not of ", name_of(view.dtype));
  }
  check_memory(view, device, "the message");
  if (reinterpret_cast<std::uintptr_t>(view.data) % message_alignment != 0) {
    fail(ErrorCode::invalid_argument, "the message is not aligned to ", message_alignment, " bytes");
  }
}

}  // namespace

std::int64_t message_bytes(std::span<const TensorSpec> tensors, double bits) {
  return native::Layout(tensors, bits).bytes();
}

struct Codec::Impl {
  Impl(Device on, std::vector<TensorSpec> specs, native::Layout layout, const CodecOptions& options)
      : device(on),
        tensors(std::move(specs)),
        storage(device, tensors, static_cast<int>(layout.segments.size()), options),
        coder(native::make_coder(device, std::move(layout), with_residuals(storage), options)),
        overlaps(tensors.size()) {}

  void check_decode(ConstView messages, std::span<const View> results, float scale) {
    check_view_count(tensors.size(), results.size(), "result");
    for (std::size_t index = 0; index < results.size(); ++index) {
      check_tensor_view(tensors[index], results[index], device, "result");
    }
    if (!std::isfinite(scale)) fail(ErrorCode::invalid_argument, "scale is ", scale);
    const std::int64_t bytes = coder->layout().bytes();
    const std::int64_t count = messages.size / bytes;
    if (count < 1 || count > std::numeric_limits<int>::max() || messages.size % bytes != 0) {
      fail(ErrorCode::bad_message, messages.size, " bytes are not one or more messages of ", bytes);
    }
    check_message_memory(messages, device);
    Overlaps::refuse_between(messages, results, "result");
    overlaps.refuse_among(results, "result");
  }

  Device device;
  std::vector<TensorSpec> tensors;
  native::EncoderStorage storage;
  std::unique_ptr<native::MessageCoder> coder;
  Overlaps overlaps;
};

Codec::Codec(Device device, std::vector<TensorSpec> tensors, const CodecOptions& options) {
  check_options(options);
  native::Layout layout(tensors, options.bits);
  require_available(device);
  impl_ = std::make_unique<Impl>(device, std::move(tensors), std::move(layout), options);
}

Codec::Codec(Codec&&) noexcept = default;
Codec& Codec::operator=(Codec&&) noexcept = default;
Codec::~Codec() = default;

std::int64_t Codec::message_bytes() const { return impl_->coder->layout().bytes(); }

const std::vector<TensorSpec>& Codec::tensors() const { return impl_->tensors; }

void Codec::encode(std::span<const ConstView> gradients, View message, Stream stream) {
  check();
  check_view_count(tensors().size(), gradients.size(), "gradient");
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    check_gradient(tensors()[index], gradients[index], impl_->device);
  }
  if (message.size != message_bytes()) {
    fail(ErrorCode::invalid_argument, "the message has room for ", message.size, " bytes, not ",
         message_bytes());
  }
  check_message_memory(message, impl_->device);
  Overlaps::refuse_between(message, gradients, "gradient");
  impl_->coder->encode(gradients, message, stream);
}

void Codec::decode(ConstView messages, std::span<const View> results, float scale, Stream stream) {
  check();
  impl_->check_decode(messages, results, scale);
  impl_->coder->decode(messages, results, scale, {}, stream);
  if (!impl_->device.is_cuda()) check();
}

void Codec::decode_checked(ConstView messages, std::span<const View> results, float scale, Stream stream) {
  impl_->check_decode(messages, results, scale);
  synchronize(impl_->device, stream);
  const Buffer on_host = impl_->device.is_cuda() ? Buffer::copy_of(messages, Device::cpu()) : Buffer();
  const auto* words = static_cast<const Word*>(impl_->device.is_cuda() ? on_host.view().data : messages.data);
  const native::Layout& layout = impl_->coder->layout();
  for (int rank = 0; rank < messages.size / layout.bytes(); ++rank) {
    inspect(words + (rank * layout.message_words), words, layout, rank);
  }
  decode(messages, results, scale, stream);
}

void Codec::check() { raise_faults(*impl_->storage.memory().faults); }

ConstView Codec::residual(std::size_t index) const { return impl_->storage.residual(index); }

ConstView Codec::dropped(std::size_t index) const { return impl_->storage.dropped(index); }

CodecStats Codec::stats(Stream stream) {
  const CodecStats stats = impl_->storage.stats(stream);
  check();
  return stats;
}

}  // namespace gradwire
