#include <algorithm>

#include "gradwire/buffer.hpp"
#include "share/exchanger.hpp"

namespace gradwire {
namespace {

/// Every rank decodes every message, in rank order, and so gets the same bits.
class GatherExchanger final : public Exchanger {
 public:
  GatherExchanger(Transport& transport, const std::vector<TensorSpec>& tensors, const SharerOptions& options)
      : transport_(transport),
        codec_(transport.device(), tensors, native_options(options)),
        messages_(transport.device(), DType::uint8, codec_.message_bytes() * transport.size()),
        gradients_(tensors.size()) {
    transport.reserve(messages_.view().bytes());
  }

  void encode(std::span<const View> gradients, Stream stream) override {
    std::copy(gradients.begin(), gradients.end(), gradients_.begin());
    const std::int64_t bytes = codec_.message_bytes();
    codec_.encode(gradients_, messages_.view().slice(transport_.rank() * bytes, bytes), stream);
  }

  void exchange(Stream stream) override { transport_.all_gather(messages_.view(), stream); }

  void decode(std::span<const View> results, Stream stream) override {
    codec_.decode(messages_.view(), results, 1.0F / static_cast<float>(transport_.size()), stream);
  }

  void check() override { codec_.check(); }

  ConstView residual(std::size_t index) override { return codec_.residual(index); }
  ConstView dropped(std::size_t index) override { return codec_.dropped(index); }

  void report(SharerStats& stats, Stream stream) override {
    stats.bytes_sent = stats.steps * codec_.message_bytes() * (transport_.size() - 1);
    stats.codec = codec_.stats(stream);
  }

 private:
  Transport& transport_;
  Codec codec_;
  Buffer messages_;
  std::vector<ConstView> gradients_;
};

}  // namespace

std::unique_ptr<Exchanger> make_gather_exchanger(Transport& transport, const std::vector<TensorSpec>& tensors,
                                                 const SharerOptions& options) {
  return std::make_unique<GatherExchanger>(transport, tensors, options);
}

}  // namespace gradwire
