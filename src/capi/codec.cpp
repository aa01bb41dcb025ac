#include "gradwire/codec.hpp"

#include "capi/conversions.hpp"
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

gradwire_status gradwire_codec_get_message_bytes(const gradwire_codec* codec, int64_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = required(codec, "codec").codec.message_bytes(); });
}

gradwire_status gradwire_codec_encode(gradwire_codec* codec, const gradwire_view* gradients, int64_t count,
                                      void* message, int64_t bytes, gradwire_stream stream) {
  return guarded([&] {
    gradwire_codec& self = required(codec, "codec");
    gw::capi::convert_views(gradients, count, "gradients", self.device, self.gradients);
    const gw::View target = gw::capi::message_view(message, bytes, "message", self.device);
    self.codec.encode(self.gradients, target, static_cast<gw::Stream>(stream));
  });
}

gradwire_status gradwire_codec_decode(gradwire_codec* codec, const void* messages, int64_t bytes,
                                      const gradwire_view* results, int64_t count, float scale,
                                      gradwire_stream stream) {
  return guarded([&] {
    gradwire_codec& self = required(codec, "codec");
    gw::capi::convert_views(results, count, "results", self.device, self.results);
    const gw::ConstView source = gw::capi::message_view(messages, bytes, "messages", self.device);
    self.codec.decode(source, self.results, scale, static_cast<gw::Stream>(stream));
  });
}

gradwire_status gradwire_codec_get_stats(gradwire_codec* codec, gradwire_codec_stats* stats,
                                         gradwire_stream stream) {
  return guarded([&] {
    const gw::capi::Sized target(stats, gw::capi::oldest_codec_stats_size, "stats");
    target.write(gw::capi::to_c(required(codec, "codec").codec.stats(static_cast<gw::Stream>(stream))));
  });
}

gradwire_status gradwire_codec_read(gradwire_codec* codec, gradwire_account account, int64_t tensor,
                                    float* values, int64_t elements, gradwire_stream stream) {
  return guarded([&] {
    const gw::Codec& self = required(codec, "codec").codec;
    const std::size_t index = gw::capi::index_from(tensor, self.tensors().size());
    gw::capi::copy_to_host(gw::capi::means_dropped(account) ? self.dropped(index) : self.residual(index),
                           values, elements, static_cast<gw::Stream>(stream));
  });
}
