#pragma once

// What the C functions of the codec and of the sharer have in common.

#include <memory>
#include <utility>
#include <vector>

#include "capi/arguments.hpp"
#include "gradwire/codec.hpp"
#include "gradwire/transport.hpp"

struct gradwire_transport {
  std::shared_ptr<gradwire::Transport> transport;
};

namespace gradwire::capi {

inline constexpr std::size_t oldest_codec_stats_size = 72;

template <class Number>
Number or_default(Number given, Number usual) {
  return given == Number{} ? usual : given;
}

inline CodecOptions options_from(const gradwire_codec_options* given) {
  constexpr std::size_t oldest_size = 48;
  if (given == nullptr) return {};
  const gradwire_codec_options options = Sized(given, oldest_size, "options").read();
  if (options.rounding != GRADWIRE_ROUNDING_NEAREST && options.rounding != GRADWIRE_ROUNDING_TOWARD_ZERO) {
    fail(ErrorCode::invalid_argument, "unknown rounding ", options.rounding);
  }
  return {
      .bits = or_default(options.bits, CodecOptions{}.bits),
      .guard = options.guard != 0 && options.no_guard == 0,
      .rounding = options.rounding == GRADWIRE_ROUNDING_NEAREST ? Rounding::nearest : Rounding::toward_zero,
      .decay = options.decay == nullptr ? CodecOptions{}.decay : *options.decay,
      .step_size = options.step_size == 0 ? std::nullopt : std::optional(options.step_size),
      .track_dropped = options.track_dropped != 0,
      .threads = options.threads};
}

inline std::vector<TensorSpec> specs_from(const gradwire_tensor_spec* tensors, std::int64_t count) {
  std::vector<TensorSpec> specs;
  for (const gradwire_tensor_spec& tensor : array_of(tensors, count, "tensors")) {
    if (tensor.name == nullptr) fail(ErrorCode::invalid_argument, "tensor ", specs.size(), " has no name");
    specs.push_back({tensor.name, tensor.elements, dtype_from(tensor.dtype)});
  }
  return specs;
}

inline std::size_t index_from(std::int64_t tensor, std::size_t count) {
  if (tensor < 0 || std::cmp_greater_equal(tensor, count)) {
    fail(ErrorCode::invalid_argument, "there is no tensor ", tensor, " among ", count);
  }
  return static_cast<std::size_t>(tensor);
}

inline View view_from(const gradwire_view& view, const char* name, Device device) {
  if (view.data == nullptr && view.elements != 0) fail(ErrorCode::invalid_argument, name, " has null data");
  return {view.data, view.elements, dtype_from(view.dtype), device};
}

/// Fills `views`, whose size is the count that the caller must give.
template <class Views>
void convert_views(const gradwire_view* given, std::int64_t count, const char* name, Device device,
                   Views& views) {
  if (count != std::ssize(views)) {
    fail(ErrorCode::invalid_argument, "got ", count, " ", name, " for ", views.size(), " tensors");
  }
  std::ranges::transform(array_of(given, count, name), views.begin(),
                         [&](const gradwire_view& view) { return view_from(view, name, device); });
}

inline bool means_dropped(gradwire_account account) {
  if (account != GRADWIRE_RESIDUAL && account != GRADWIRE_DROPPED) {
    fail(ErrorCode::invalid_argument, "unknown account ", account);
  }
  return account == GRADWIRE_DROPPED;
}

inline void copy_to_host(ConstView from, float* values, std::int64_t elements, Stream stream) {
  if (elements != from.size) {
    fail(ErrorCode::invalid_argument, "got room for ", elements, " values, but the tensor has ", from.size);
  }
  const std::span<float> target = array_of(values, elements, "values");
  // A copy to pageable memory waits for the stream without a deadline.
  synchronize(from.device, stream);
  copy(from, view_of(target), stream);
  synchronize(from.device, stream);
}

inline gradwire_codec_stats to_c(const CodecStats& totals) {
  return {.steps = totals.steps,
          .skipped_steps = totals.skipped_steps,
          .deferred_tiles = totals.deferred_tiles,
          .guard_clips = totals.guard_clips,
          .density = totals.density,
          .slot_fill = totals.slot_fill,
          .dropped_norm = totals.dropped_norm,
          .residual_norm = totals.residual_norm};
}

}  // namespace gradwire::capi
