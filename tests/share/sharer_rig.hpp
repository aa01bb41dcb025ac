#pragma once

#include "comm/together.hpp"
#include "gradwire/sharer.hpp"
#include "support/gradients.hpp"
#include "support/ranks.hpp"

namespace gradwire::test {

using Floats = std::vector<float>;
using Peer = const std::shared_ptr<Transport>&;

inline constexpr std::array all_exchanges{Exchange::gather, Exchange::dense};

/// The threshold suits gradients of size 1.
inline constexpr std::array all_ways_to_share{SharerOptions{}, SharerOptions{.exchange = Exchange::dense},
                                              SharerOptions{.nd4j = Nd4jOptions{.threshold = 3}}};

/// A Sharer for float32 tensors that lie end to end in one buffer.
class SharerRig {
 public:
  SharerRig(Peer transport, Stream stream, const std::vector<TensorSpec>& tensors,
            const SharerOptions& options)
      : sharer(transport, tensors, options), stream_(stream) {
    std::int64_t total = 0;
    for (const TensorSpec& tensor : tensors) total += tensor.elements;
    buffer = Buffer::zeros(transport->device(), DType::float32, total);
    std::int64_t start = 0;
    for (const TensorSpec& tensor : tensors) {
      views.push_back(buffer.view().slice(start, tensor.elements));
      start += tensor.elements;
    }
  }

  /// Replaces `values` by the result.
  void average(Floats& values) {
    copy(view_of(values), buffer.view(), stream_);
    sharer.average(views, stream_);
    sharer.synchronize(stream_);
    copy(buffer.view(), view_of(values), stream_);
    sharer.synchronize(stream_);
  }

  Sharer sharer;
  Buffer buffer;
  std::vector<View> views;

 private:
  Stream stream_;
};

/// Collective.
inline std::vector<double> mean_over_ranks(Transport& transport, const std::vector<double>& mine) {
  const std::vector<double> all = comm::gather_records(transport, mine);
  std::vector<double> mean(mine.size());
  for (std::size_t index = 0; index < all.size(); ++index)
    mean[index % mine.size()] += all[index] / transport.size();
  return mean;
}

/// Collective. Whether all ranks hold the same bits.
template <class T>
bool same_on_all_ranks(Transport& transport, const std::vector<T>& mine) {
  const std::string_view bytes(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(T));
  const std::size_t hash = std::hash<std::string_view>{}(bytes);
  return std::ranges::count(comm::gather_records(transport, hash), hash) == transport.size();
}

}  // namespace gradwire::test
