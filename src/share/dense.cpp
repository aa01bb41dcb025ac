#include <algorithm>

#include "core/fail.hpp"
#include "gradwire/buffer.hpp"
#include "share/dense_steps.hpp"
#include "share/exchanger.hpp"

namespace gradwire {
namespace {

/// All tensors go through one float32 all-reduce, followed by a flag for values that are not finite.
class DenseExchanger final : public Exchanger {
 public:
  DenseExchanger(Transport& transport, const std::vector<TensorSpec>& tensors, const SharerOptions& options)
      : transport_(transport), device_(transport.device()), tracks_dropped_(options.track_dropped) {
    for (const TensorSpec& tensor : tensors) {
      starts_.push_back(starts_.back() + tensor.elements);
      longest_ = std::max(longest_, tensor.elements);
    }
    packed_ = Buffer::zeros(device_, DType::float32, starts_.back() + 1);
    counts_ = Buffer::zeros(device_, DType::uint8, sizeof(DenseCounts));
    if (tracks_dropped_) dropped_ = Buffer::zeros(device_, DType::float32, starts_.back());
    transport.reserve(packed_.view().bytes());
  }

  void encode(std::span<const View> gradients, Stream stream) override {
    const float scale = 1.0F / static_cast<float>(transport_.size());
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const View& gradient = gradients[index];
      run(gradient.size, PackDense{gradient.data, gradient.dtype, scale, packed(index), not_finite()},
          stream);
    }
  }

  void exchange(Stream stream) override { transport_.all_reduce(packed_.view(), stream); }

  void decode(std::span<const View> results, Stream stream) override {
    for (std::size_t index = 0; index < results.size(); ++index) {
      const View& result = results[index];
      float* lost = tracks_dropped_ ? dropped_.view().as<float>() + starts_[index] : nullptr;
      run(result.size, UnpackDense{result.data, result.dtype, packed(index), not_finite(), lost}, stream);
    }
    run(1, FinishDense{.not_finite = not_finite(), .counts = static_cast<DenseCounts*>(counts_.view().data)},
        stream);
  }

  /// An all-reduce has no headers that could disagree.
  void check() override {}

  ConstView residual(std::size_t index) override {
    if (zeros_.size() < longest_) zeros_ = Buffer::zeros(device_, DType::float32, longest_);
    return zeros_.view().slice(0, length(index));
  }

  ConstView dropped(std::size_t index) override {
    if (!tracks_dropped_) fail(ErrorCode::invalid_argument, "dropped() needs the option track_dropped");
    return dropped_.view().slice(starts_[index], length(index));
  }

  void report(SharerStats& stats, Stream stream) override {
    DenseCounts counts{};
    copy(counts_.view(), {&counts, sizeof counts, DType::uint8}, stream);
    synchronize(device_, stream);
    stats.bytes_sent = ring_bytes(packed_.size(), transport_.size(), stats.steps);
    stats.codec = {.steps = counts.steps, .skipped_steps = counts.skipped_steps, .density = 1};
  }

 private:
  [[nodiscard]] std::int64_t length(std::size_t index) const { return starts_[index + 1] - starts_[index]; }
  [[nodiscard]] float* packed(std::size_t index) const { return packed_.view().as<float>() + starts_[index]; }
  [[nodiscard]] float* not_finite() const { return packed(starts_.size() - 1); }

  template <class Step>
  void run(std::int64_t count, const Step step, Stream stream) const {
    if (count == 0) return;
    if (device_.is_cuda()) {
      gpu::for_each_element(device_, count, step, stream);
      return;
    }
    with_gradient_type(step.dtype, [&]<class T>(T /*type*/) {
      for (std::int64_t index = 0; index < count; ++index) step.template at<T>(index);
    });
  }

  Transport& transport_;
  Device device_;
  bool tracks_dropped_;
  std::vector<std::int64_t> starts_{0};
  std::int64_t longest_ = 0;
  Buffer packed_;
  Buffer counts_;
  Buffer dropped_;
  Buffer zeros_;  ///< Made when a residual is first asked for.
};

}  // namespace

std::unique_ptr<Exchanger> make_dense_exchanger(Transport& transport, const std::vector<TensorSpec>& tensors,
                                                const SharerOptions& options) {
  return std::make_unique<DenseExchanger>(transport, tensors, options);
}

}  // namespace gradwire
