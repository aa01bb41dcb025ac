#include "gradwire/codec.hpp"

#include "capi/arguments.hpp"
#include "capi/status.hpp"

namespace gw = gradwire;
using gw::capi::guarded;
using gw::capi::required;

struct gradwire_codec {
  gw::Device device;
  gw::Codec codec;
  // One per tensor, kept so that a step does not allocate.
  std::vector<gw::ConstView> gradients;
  std::vector<gw::View> results;
};

namespace gradwire::capi {
namespace {

constexpr std::size_t oldest_options_size = 24;
constexpr std::size_t oldest_stats_size = 72;

CodecOptions options_from(const gradwire_codec_options* given) {
  if (given == nullptr) return {};
  const gradwire_codec_options options = Sized(given, oldest_options_size, "options").read();
  return {.bits = options.bits, .guard = options.no_guard == 0, .threads = options.threads};
}

std::vector<TensorSpec> specs_from(const gradwire_tensor_spec* tensors, std::int64_t count) {
  std::vector<TensorSpec> specs;
  for (const gradwire_tensor_spec& tensor : array_of(tensors, count, "tensors")) {
    if (tensor.name == nullptr) fail(ErrorCode::invalid_argument, "tensor ", specs.size(), " has no name");
    specs.push_back({tensor.name, tensor.elements, dtype_from(tensor.dtype)});
  }
  return specs;
}

template <class Void>
void convert_views(const gradwire_view* given, std::int64_t count, const char* name, Device device,
                   std::vector<BasicView<Void>>& views) {
  if (count != std::ssize(views)) {
    fail(ErrorCode::invalid_argument, "got ", count, " ", name, " for ", views.size(), " tensors");
  }
  std::ranges::transform(array_of(given, count, name), views.begin(), [&](const gradwire_view& view) {
    if (view.data == nullptr && view.elements != 0) fail(ErrorCode::invalid_argument, name, " has null data");
    return BasicView<Void>{view.data, view.elements, dtype_from(view.dtype), device};
  });
}

template <class Void>
BasicView<Void> message_view(Void* data, std::int64_t bytes, const char* name, Device device) {
  if (data == nullptr) fail(ErrorCode::invalid_argument, name, " is null");
  if (bytes < 0) fail(ErrorCode::invalid_argument, name, " has a negative length, ", bytes);
  return {data, bytes, DType::uint8, device};
}

}  // namespace
}  // namespace gradwire::capi

gradwire_status gradwire_codec_create(gradwire_device device, const gradwire_tensor_spec* tensors,
                                      int64_t count, const gradwire_codec_options* options,
                                      gradwire_codec** codec) {
  return guarded([&] {
    required(codec, "codec") = nullptr;
    const gw::Device place = gw::capi::device_from(device);
    gw::Codec made(place, gw::capi::specs_from(tensors, count), gw::capi::options_from(options));
    const std::size_t size = made.tensors().size();
    *codec = new gradwire_codec{place, std::move(made), std::vector<gw::ConstView>(size),
                                std::vector<gw::View>(size)};
  });
}

void gradwire_codec_destroy(gradwire_codec* codec) { delete codec; }

gradwire_status gradwire_codec_message_bytes(const gradwire_codec* codec, int64_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = required(codec, "codec").codec.message_bytes(); });
}

gradwire_status gradwire_codec_encode(gradwire_codec* codec, const gradwire_view* gradients, int64_t count,
                                      void* message, int64_t bytes, gradwire_stream stream) {
  return guarded([&] {
    gradwire_codec& self = required(codec, "codec");
    gw::capi::convert_views(gradients, count, "gradients", self.device, self.gradients);
    self.codec.encode(self.gradients, gw::capi::message_view(message, bytes, "message", self.device),
                      static_cast<gw::Stream>(stream));
  });
}

gradwire_status gradwire_codec_decode(gradwire_codec* codec, const void* messages, int64_t bytes,
                                      const gradwire_view* results, int64_t count, float scale,
                                      gradwire_stream stream) {
  return guarded([&] {
    gradwire_codec& self = required(codec, "codec");
    gw::capi::convert_views(results, count, "results", self.device, self.results);
    self.codec.decode(gw::capi::message_view(messages, bytes, "messages", self.device), self.results, scale,
                      static_cast<gw::Stream>(stream));
  });
}

gradwire_status gradwire_codec_get_stats(gradwire_codec* codec, gradwire_codec_stats* stats,
                                         gradwire_stream stream) {
  return guarded([&] {
    const gw::capi::Sized target(stats, gw::capi::oldest_stats_size, "stats");
    const gw::CodecStats totals = required(codec, "codec").codec.stats(static_cast<gw::Stream>(stream));
    target.write({.steps = totals.steps,
                  .skipped_steps = totals.skipped_steps,
                  .deferred_tiles = totals.deferred_tiles,
                  .guard_clips = totals.guard_clips,
                  .density = totals.density,
                  .slot_fill = totals.slot_fill,
                  .dropped_norm = totals.dropped_norm,
                  .residual_norm = totals.residual_norm});
  });
}
