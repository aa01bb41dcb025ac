#include "gradwire/codec.hpp"

#include <cmath>
#include <limits>

#include "core/fail.hpp"
#include "encode/backend.hpp"
#include "encode/inspect.hpp"
#include "encode/tensors.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire {
namespace {

using native::Word;

constexpr std::size_t message_alignment = 16;

template <class T>
View bytes_of(T* objects, std::size_t count) {
  return {objects, static_cast<std::int64_t>(count * sizeof(T)), DType::uint8, Device::cpu()};
}

double share(double part, double whole) { return whole > 0 ? part / whole : 0; }

void check_message_memory(ConstView view, Device device) {
  if (view.dtype != DType::uint8) {
    fail(ErrorCode::invalid_argument, "a message is a view of uint8, not of ", name_of(view.dtype));
  }
  if (view.device != device) {
    fail(ErrorCode::invalid_argument, "the message is on ", name_of(view.device), ", not on ",
         name_of(device));
  }
  if (view.data == nullptr) fail(ErrorCode::invalid_argument, "the message is null");
  if (reinterpret_cast<std::uintptr_t>(view.data) % message_alignment != 0) {
    fail(ErrorCode::invalid_argument, "the message is not aligned to ", message_alignment, " bytes");
  }
}

}  // namespace

struct Codec::Impl {
  Impl(Device on, std::vector<TensorSpec> specs, const CodecOptions& options)
      : device(on), tensors(std::move(specs)), layout(tensors, options.bits) {
    require_available(device);
    std::vector<int> segment_of_tile;
    for (std::size_t index = 0; index < layout.segments.size(); ++index) {
      segment_of_tile.insert(segment_of_tile.end(), layout.segments[index].tiles, static_cast<int>(index));
    }
    memory = {.segments = place(layout.segments),
              .segment_of_tile = place(segment_of_tile),
              .states = place(std::vector<native::SegmentState>(layout.segments.size())),
              .residuals = zeroed_residuals(),
              .dropped = options.track_dropped ? zeroed_residuals() : nullptr,
              .totals = place(std::vector<native::Totals>(1)),
              .faults = make_faults(),
              .message_words = layout.message_words,
              .layout_hash = layout.hash,
              .method = {.guard = options.guard && !options.step,
                         .toward_zero = options.rounding == Rounding::toward_zero,
                         .decay = static_cast<float>(options.decay),
                         .fixed_step = static_cast<float>(options.step.value_or(0))}};
    tracks_dropped = options.track_dropped;
    backend = device.is_cuda()
                  ? make_cuda_backend(layout, memory, device)
                  : make_cpu_backend(layout, memory, options.simd.value_or(best_simd()), options.threads);
  }

  template <class T>
  T* keep(Buffer buffer) {
    return static_cast<T*>(buffers.emplace_back(std::move(buffer)).view().data);
  }

  template <class T>
  T* place(std::vector<T> table) {
    return keep<T>(Buffer::copy_of(bytes_of(table.data(), table.size()), device));
  }

  float* zeroed_residuals() {
    return keep<float>(Buffer::zeros(device, DType::float32, layout.residual_elements));
  }

  native::Faults* make_faults() {
    constexpr std::int64_t bytes = sizeof(native::Faults);
    return new (keep<void>(device.is_cuda() ? Buffer::pinned(device, DType::uint8, bytes)
                                            : Buffer(device, DType::uint8, bytes))) native::Faults;
  }

  /// Checks the arguments of a decode.
  [[nodiscard]] int count_messages(ConstView messages, std::span<const View> results, float scale) const {
    check_view_count(tensors.size(), results.size(), "result");
    for (std::size_t index = 0; index < results.size(); ++index) {
      check_tensor_view(tensors[index], results[index], device, "result");
    }
    if (!std::isfinite(scale)) fail(ErrorCode::invalid_argument, "scale is ", scale);
    const std::int64_t bytes = layout.message_words * std::int64_t{sizeof(Word)};
    const std::int64_t count = messages.size / bytes;
    if (count < 1 || count > std::numeric_limits<int>::max() || messages.size % bytes != 0) {
      fail(ErrorCode::bad_message, messages.size, " bytes are not one or more messages of ", bytes);
    }
    check_message_memory(messages, device);
    return static_cast<int>(count);
  }

  [[nodiscard]] ConstView part_of(const float* all, std::size_t index) const {
    if (index >= tensors.size()) {
      fail(ErrorCode::invalid_argument, "there is no tensor ", index, " among ", tensors.size());
    }
    return view_of(all + layout.residual_starts[index], tensors[index].elements, device);
  }

  Device device;
  std::vector<TensorSpec> tensors;
  native::Layout layout;
  std::vector<Buffer> buffers;
  native::CodecMemory memory;
  bool tracks_dropped = false;
  std::unique_ptr<native::Backend> backend;
};

Codec::Codec(Device device, std::vector<TensorSpec> tensors, const CodecOptions& options) {
  check_options(options);
  impl_ = std::make_unique<Impl>(device, std::move(tensors), options);
}

Codec::Codec(Codec&&) noexcept = default;
Codec& Codec::operator=(Codec&&) noexcept = default;
Codec::~Codec() = default;

std::int64_t Codec::message_bytes() const { return impl_->layout.message_words * std::int64_t{sizeof(Word)}; }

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
  impl_->backend->encode(gradients, static_cast<Word*>(message.data), stream);
}

void Codec::decode(ConstView messages, std::span<const View> results, float scale, Stream stream) {
  check();
  const int count = impl_->count_messages(messages, results, scale);
  impl_->backend->decode(static_cast<const Word*>(messages.data), count, results, scale, stream);
  if (!impl_->device.is_cuda()) check();
}

void Codec::decode_checked(ConstView messages, std::span<const View> results, float scale, Stream stream) {
  const int count = impl_->count_messages(messages, results, scale);
  synchronize(impl_->device, stream);
  const Buffer on_host = impl_->device.is_cuda() ? Buffer::copy_of(messages, Device::cpu()) : Buffer();
  const auto* words = static_cast<const Word*>(impl_->device.is_cuda() ? on_host.view().data : messages.data);
  for (int rank = 0; rank < count; ++rank) {
    inspect(words + (rank * impl_->layout.message_words), words, impl_->layout, rank);
  }
  decode(messages, results, scale, stream);
}

void Codec::check() { raise_faults(*impl_->memory.faults); }

ConstView Codec::residual(std::size_t index) const { return impl_->part_of(impl_->memory.residuals, index); }

ConstView Codec::dropped(std::size_t index) const {
  if (!impl_->tracks_dropped) fail(ErrorCode::invalid_argument, "dropped() needs the option track_dropped");
  return impl_->part_of(impl_->memory.dropped, index);
}

CodecStats Codec::stats(Stream stream) {
  const double residual_squares = impl_->backend->residual_squares(stream);
  check();
  native::Totals totals;
  const View target = bytes_of(&totals, 1);
  copy({impl_->memory.totals, target.size, DType::uint8, impl_->device}, target, stream);
  synchronize(impl_->device, stream);

  const native::Layout& layout = impl_->layout;
  const auto steps = static_cast<double>(totals.steps);
  const double sent =
      static_cast<double>(totals.entries) + (steps * static_cast<double>(layout.raw_elements));
  return {.steps = static_cast<std::int64_t>(totals.steps),
          .skipped_steps = static_cast<std::int64_t>(totals.skipped_steps),
          .deferred_tiles = static_cast<std::int64_t>(totals.deferred_tiles),
          .guard_clips = static_cast<std::int64_t>(totals.guard_clips),
          .density = share(sent, steps * static_cast<double>(layout.elements)),
          .slot_fill =
              share(static_cast<double>(totals.used_words), steps * static_cast<double>(layout.capacity)),
          .dropped_norm = std::sqrt(totals.dropped_squares),
          .residual_norm = std::sqrt(residual_squares)};
}

}  // namespace gradwire
