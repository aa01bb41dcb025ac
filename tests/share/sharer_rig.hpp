#pragma once

#include <bit>
#include <functional>
#include <numeric>

#include "comm/agreement.hpp"
#include "core/floats.hpp"
#include "gradwire/sharer.hpp"
#include "support/gradients.hpp"
#include "support/ranks.hpp"

namespace gradwire::test {

using Floats = std::vector<float>;

/// The indices of each bucket's tensors.
using Grouping = std::vector<std::vector<std::size_t>>;

/// The threshold suits gradients of size 1.
inline constexpr SharerOptions nd4j_way{.nd4j = Nd4jOptions{.threshold = 3}};

/// Enough for a shard of any model at 1 bit or more.
inline constexpr std::int64_t shard_elements = 8 * 4096;

/// The node of a rank where the number of ranks stands for a layout: 4 are two nodes of neighbours, 6 are two
/// interleaved nodes, and 8 are four interleaved nodes, which is enough for sharded across them.
inline std::optional<int> node_of(int rank, int ranks) {
  if (ranks == 4) return rank / 2;
  if (ranks == 6) return 7 - (10 * (rank % 2));
  if (ranks == 8) return rank % 4;
  return std::nullopt;
}

/// `options` with two_level if node_of has a layout for these ranks, and otherwise with each other exchange.
inline std::vector<SharerOptions> each_exchange(const Transport& transport, SharerOptions options = {}) {
  options.threads = 1;
  options.node = node_of(transport.rank(), transport.ranks());
  std::vector<SharerOptions> all;
  for (const Exchange exchange : {Exchange::gather, Exchange::sharded, Exchange::two_level, Exchange::dense,
                                  Exchange::reduce_scatter}) {
    options.exchange = exchange;
    if ((exchange == Exchange::two_level) == options.node.has_value()) all.push_back(options);
  }
  return all;
}

inline std::vector<SharerOptions> each_exchange_and_codec(const Transport& transport) {
  std::vector<SharerOptions> all = each_exchange(transport);
  if (!all.front().node) all.push_back(nd4j_way);
  return all;
}

inline std::string_view way_of(const SharerOptions& options) {
  return options.nd4j ? "nd4j" : name_of(options.exchange);
}

/// The launcher's setups and, where ranks are threads, those that node_of has a layout for.
inline std::vector<RanksSetup> setups_with_nodes() {
  std::vector<RanksSetup> setups = launcher().setups;
  if (setups.front().transport != "in-process") return setups;
  for (const Device device : {Device::cpu(), Device::cuda()}) {
    for (const int ranks : {4, 6, 8}) setups.push_back({"in-process", device, ranks});
  }
  return setups;
}

/// Those of them with one of these numbers of ranks, and any that is not in-process. It is for long tests.
inline std::vector<RanksSetup> setups_of(std::initializer_list<int> ranks) {
  std::vector<RanksSetup> setups = setups_with_nodes();
  std::erase_if(setups, [&](const RanksSetup& setup) {
    return setup.transport == "in-process" && std::ranges::count(ranks, setup.ranks) == 0;
  });
  return setups;
}

#define GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(Suite)                                           \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(gradwire::test::setups_with_nodes()), \
                           testing::PrintToStringParamName())

/// A transport only moves bytes, so long runs need not be repeated where steps are slow.
inline bool has_quick_steps(const Transport& transport) {
  return transport.name() == "in-process" && !transport.device().is_cuda();
}

/// A tensor with a shard for every rank, a matrix with a single owner, and three too small to encode. The
/// number of ranks divides none of the lengths but 0.
inline std::vector<TensorSpec> model(int ranks) {
  return {{"embedding", (ranks * shard_elements) + 1237},
          {"none", 0},
          {"weight", 97 * 103, DType::float32, {97, 103}},
          {"gain", 1},
          {"bias", 13}};
}

/// The tensors of model() in three buckets, out of order.
inline Grouping three_buckets() { return {{4, 1}, {3, 0}, {2}}; }

/// A rank's gradients of any length, in stretches from a small pool, which is quick to draw.
class Gradients {
 public:
  Gradients(Pattern pattern, const Transport& transport) : source_(pattern, stretch, transport.rank()) {}

  Floats next(std::size_t elements, float scale = 1) {
    Floats values(elements);
    for (std::size_t first = 0; first < elements; first += stretch) {
      source_.fill(std::span(values).subspan(first, std::min(stretch, elements - first)), scale);
    }
    return values;
  }

 private:
  static constexpr std::size_t stretch = 5003;
  GradientSource source_;
};

/// A Sharer whose gradients lie end to end in one float32 buffer. One of 16 bits fills half of its place.
class SharerRig {
 public:
  SharerRig(Peer transport, Stream stream, const std::vector<TensorSpec>& specs, const SharerOptions& options)
      : sharer(transport, specs, options), tensors(specs), rank_(transport->rank()), stream_(stream) {
    for (const TensorSpec& tensor : tensors) starts_.push_back(starts_.back() + tensor.elements);
    buffer = Buffer::zeros(transport->device(), DType::float32, size());
    staged_.resize(size());
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      views.push_back(buffer.view().slice(starts_[index], tensors[index].elements));
      views.back().dtype = tensors[index].dtype;
    }
  }

  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] std::int64_t size() const { return starts_.back(); }
  [[nodiscard]] std::int64_t start_of(std::size_t tensor) const { return starts_[tensor]; }

  /// One tensor's part of a vector that has size() values.
  template <class Vector>
  [[nodiscard]] auto part(Vector& values, std::size_t tensor) const {
    return std::span(values).subspan(starts_[tensor], tensors[tensor].elements);
  }

  /// The part of that whose mean this rank gets.
  template <class Vector>
  [[nodiscard]] auto own_part(Vector& values, std::size_t tensor) const {
    const Shard shard = sharer.shard(tensors[tensor].name, rank_);
    return part(values, tensor).subspan(shard.first, shard.elements);
  }

  /// Collective. Later steps start these buckets in turn, or call average if there are none.
  void group(const Grouping& grouping) {
    buckets.clear();
    for (const std::vector<std::size_t>& indices : grouping) {
      buckets.push_back({sharer.bucket(indices), {}});
      for (const std::size_t index : indices) buckets.back().views.push_back(views[index]);
    }
  }

  void start(std::size_t bucket) { sharer.start(buckets[bucket].bucket, buckets[bucket].views, stream_); }

  /// One step on what the buffer holds.
  void step() {
    if (buckets.empty()) {
      sharer.average(views, stream_);
      return;
    }
    for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) start(bucket);
    sharer.wait(stream_);
  }

  void put(const Floats& values) {
    staged_ = values;
    for_each_narrow_tensor([&]<class T>(std::size_t tensor, T* place) {
      std::ranges::transform(part(values, tensor), place, [](float value) { return narrow<T>(value); });
    });
    copy(view_of(staged_), buffer.view(), stream_);
  }

  /// Waits for the results, and throws what went wrong.
  void get(Floats& values) {
    sharer.synchronize(stream_);
    peek(values);
  }

  /// What the stream sees of the gradients, also in mid-step.
  void peek(Floats& values) {
    copy(buffer.view(), view_of(staged_), stream_);
    synchronize(buffer.view().device, stream_);
    values = staged_;
    for_each_narrow_tensor([&]<class T>(std::size_t tensor, T* place) {
      for (float& value : part(values, tensor)) value = widen(*place++);
    });
  }

  /// Replaces `values` by the result.
  void average(Floats& values) {
    put(values);
    step();
    get(values);
  }

  [[nodiscard]] Floats result_of(Floats values) {
    average(values);
    return values;
  }

  [[nodiscard]] Floats residuals() {
    return collect([&](std::string_view name) { return sharer.residual(name, stream_); });
  }
  [[nodiscard]] Floats dropped() {
    return collect([&](std::string_view name) { return sharer.dropped(name); });
  }

  struct BucketAndViews {
    Bucket bucket;
    std::vector<View> views;
  };

  Buffer buffer;  ///< Outlives the Sharer, whose destructor finishes the buckets that were started.
  Sharer sharer;
  std::vector<TensorSpec> tensors;
  std::vector<View> views;
  std::vector<BucketAndViews> buckets;

 private:
  template <class Body>
  void for_each_narrow_tensor(Body body) {
    for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      void* place = part(staged_, tensor).data();
      if (tensors[tensor].dtype == DType::float16) body(tensor, static_cast<Float16*>(place));
      if (tensors[tensor].dtype == DType::bfloat16) body(tensor, static_cast<BFloat16*>(place));
    }
  }

  Floats collect(const std::function<ConstView(std::string_view)>& read) {
    Floats all(size());
    for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      std::ranges::copy(download(read(tensors[tensor].name), stream_), part(all, tensor).begin());
    }
    return all;
  }

  int rank_;
  Stream stream_;
  std::vector<std::int64_t> starts_{0};
  Floats staged_;
};

/// Any NaN equals any other.
inline testing::AssertionResult same_bits(std::span<const float> left, std::span<const float> right) {
  if (left.size() != right.size()) return testing::AssertionFailure() << "the lengths differ";
  for (std::size_t index = 0; index < left.size(); ++index) {
    if (std::bit_cast<std::uint32_t>(left[index]) == std::bit_cast<std::uint32_t>(right[index])) continue;
    if (std::isnan(left[index]) && std::isnan(right[index])) continue;
    return testing::AssertionFailure()
           << "element " << index << ": " << left[index] << " and " << right[index];
  }
  return testing::AssertionSuccess();
}

inline std::size_t count_nan(std::span<const float> values) {
  return std::ranges::count_if(values, [](float value) { return std::isnan(value); });
}

/// Collective. Summed in float32.
template <class T>
Floats mean_over_ranks(Transport& transport, const std::vector<T>& mine, Stream stream) {
  Floats shares(mine.size());
  std::ranges::transform(mine, shares.begin(),
                         [&](T value) { return static_cast<float>(value / transport.ranks()); });
  const Buffer sums = upload(shares, transport.device());
  transport.all_reduce(sums.view(), stream);
  transport.synchronize(stream);
  return download(sums.view(), stream);
}

/// Collective. Whether all ranks hold the same bits.
template <class T>
bool same_on_all_ranks(Transport& transport, const std::vector<T>& mine) {
  const std::string_view bytes(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(T));
  const std::size_t hash = std::hash<std::string_view>{}(bytes);
  return std::ranges::count(comm::gather_records(transport, hash), hash) == transport.ranks();
}

/// Collective. It allocates nothing after its first call.
inline void barrier(Transport& transport) {
  std::array<std::uint8_t, 64> bytes{};
  transport.all_gather_host(view_of(bytes).slice(0, transport.ranks()));
}

}  // namespace gradwire::test
