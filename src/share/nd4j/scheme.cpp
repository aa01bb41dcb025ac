#include "share/scheme.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/streams.hpp"
#include "gradwire/buffer.hpp"
#include "share/bucket_scratch.hpp"
#include "share/handshake.hpp"
#include "share/nd4j/policy.hpp"
#include "share/nd4j/sizes.hpp"
#include "share/nd4j/steps.hpp"

namespace gradwire {
namespace {

std::vector<std::int64_t> starts_of(std::span<const TensorSpec> tensors) {
  std::vector<std::int64_t> starts{0};
  for (const TensorSpec& tensor : tensors) starts.push_back(starts.back() + tensor.elements);
  return starts;
}

/// The tensors are one flat vector with one threshold. No state changes until every rank has announced its
/// message, so a step that is skipped or refused leaves no trace in the residual or the threshold.
class Nd4jScheme final : public Scheme {
 public:
  Nd4jScheme(Transport& transport, Meter& meter, std::span<const TensorSpec> tensors,
             const SharerOptions& options)
      : transport_(transport),
        meter_(meter),
        tensors_(tensors),
        arrangement_text_(
            concat("rank ", transport.rank(), " of ", transport.ranks(), ", ", describe_codec(options))),
        device_(transport.device()),
        scale_(options.nd4j->sum ? 1 : 1.0F / static_cast<float>(transport.ranks())),
        tracks_dropped_(options.track_dropped),
        starts_(starts_of(tensors)),
        policy_(*options.nd4j, elements()),
        codec_(device_, elements(), {.threads = options.threads}),
        sizes_(transport),
        residual_(Buffer::zeros(device_, DType::float32, elements())),
        dropped_(Buffer::zeros(device_, DType::float32, tracks_dropped_ ? elements() : 0)),
        scratch_(device_,
                 {{DType::float32, elements()}, {DType::int32, transport.ranks() * policy_.bitmap_words()}}),
        tallies_(Buffer::zeros(device_, DType::uint8, tally_bytes * slots)),
        on_host_(Buffer::on_host(device_, DType::uint8, tally_bytes)) {
    received_.reserve(static_cast<std::size_t>(transport.ranks()));
    outgoing_.resize(static_cast<std::size_t>(transport.ranks()));
    incoming_.resize(outgoing_.size());
    transport.reserve(2 * messages_.bytes());
  }

  [[nodiscard]] const Route& route() const override { return route_; }

  std::unique_ptr<Exchanger> make_exchanger(std::span<const std::size_t> tensors) override {
    if (tensors.size() != tensors_.size() || !std::ranges::is_sorted(tensors)) {
      fail(ErrorCode::invalid_argument, "with the nd4j codec a bucket must hold all tensors, in their order");
    }
    return std::make_unique<Whole>(*this);
  }

  void applied(std::variant<float, ConstView> /*factors*/, Stream /*stream*/) override {
    fail(ErrorCode::invalid_argument, "the nd4j codec cannot follow how a result was applied");
  }
  void roll_back(Stream /*stream*/) override {
    fail(ErrorCode::invalid_argument, "the nd4j codec cannot roll back a step that was finite");
  }
  void give_back(std::size_t /*tensor*/, ConstView /*result*/, Stream /*stream*/) override {
    fail(ErrorCode::invalid_argument, "the nd4j codec cannot take a result back");
  }

  void check() override { codec_.check(); }

  ConstView residual(std::size_t index) override { return part_of(residual_, index); }

  ConstView dropped(std::size_t index) override {
    if (!tracks_dropped_) fail(ErrorCode::invalid_argument, "dropped() needs the option track_dropped");
    return part_of(dropped_, index);
  }

  void report(SharerStats& stats, Stream stream) override {
    zero(tally(scratch), stream);
    run(elements(), SumSquares{.values = start_of(residual_, 0)}, scratch, stream);
    const double offered = static_cast<double>(elements()) * static_cast<double>(steps_ - skipped_steps_);
    stats.steps = steps_;
    stats.codec = {.steps = steps_,
                   .skipped_steps = skipped_steps_,
                   .density = offered > 0 ? static_cast<double>(entries_) / offered : 0,
                   .dropped_norm = std::sqrt(read(clipped, stream).squares),
                   .residual_norm = std::sqrt(read(scratch, stream).squares)};
    stats.nd4j_threshold = policy_.threshold();
    stats.nd4j_bitmap_steps = bitmap_steps_;
  }

  std::int64_t steps(Stream /*stream*/) override { return steps_; }

  Snapshot snapshot(Stream /*stream*/) override {
    Snapshot snapshot{.codec = "nd4j", .arrangement = arrangement_text_, .history = policy_.history()};
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      snapshot.tensors.push_back({.name = tensors_[index].name,
                                  .elements = tensors_[index].elements,
                                  .residual = part_of(residual_, index),
                                  .dropped = tracks_dropped_ ? part_of(dropped_, index) : View{},
                                  .lane = {0, tensors_[index].elements}});
    }
    return snapshot;
  }

  void check_histories(const Snapshot& loaded) const override { Nd4jPolicy(policy_).resume(loaded.history); }

  void resume(const Snapshot& loaded, Stream /*stream*/) override { policy_.resume(loaded.history); }

 private:
  class Whole final : public Exchanger {
   public:
    explicit Whole(Nd4jScheme& scheme) : scheme_(scheme) {}
    void run(std::span<const View> gradients, Stream stream) override { scheme_.average(gradients, stream); }

   private:
    Nd4jScheme& scheme_;
  };

  void average(std::span<const View> gradients, Stream stream) {
    meter_.time(Phase::encode, stream, [&] { survey(gradients, stream); });
    meter_.time(Phase::exchange, stream, [&] { sizes_.exchange(steps_, message_.words, finite_, policy_); },
                {.bytes_sent = sizes_.bytes_sent()});
    ++steps_;
    meter_.time(Phase::encode, stream, [&] { encode(stream); });
    const std::int64_t words = sizes_.all_finite() ? message_.words * (transport_.ranks() - 1) : 0;
    meter_.time(Phase::exchange, stream, [&] { exchange(stream); },
                {.bytes_sent = words * std::int64_t{sizeof(std::int32_t)}});
    meter_.time(Phase::decode, stream, [&] { decode(gradients, stream); });
  }

  void survey(std::span<const View> gradients, Stream stream) {
    if (device_.is_cuda() && gpu::is_capturing(device_, stream)) {
      fail(ErrorCode::invalid_argument, "the nd4j codec waits for its sizes, so a CUDA graph cannot hold it");
    }
    zero(tally(scratch), stream);
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const View& gradient = gradients[index];
      run(gradient.size,
          SurveyGradient{gradient.data, gradient.dtype, start_of(residual_, index), policy_.threshold(),
                         flat_from(index)},
          scratch, stream);
    }
    const Tally found = read(scratch, stream);
    codec_.check();
    finite_ = found.not_finite == 0;
    message_ = policy_.choose(found.hits, found.half_hits);
  }

  void encode(Stream stream) {
    if (!sizes_.all_finite()) {
      ++skipped_steps_;
      if (tracks_dropped_) {
        run(elements(), DropGradient{.flat = flat_from(0), .dropped = start_of(dropped_, 0)}, scratch,
            stream);
      }
      return;
    }
    // Even with nothing to send, this adds the gradient to the residual. The limit only bounds the room.
    const bool list = message_.format == nd4j::Format::threshold;
    codec_.encode(residual_.view(), flat_, slot_of(transport_.rank()),
                  {.format = message_.format,
                   .threshold = policy_.threshold(),
                   .limit = list ? std::optional(policy_.bitmap_words() - nd4j::header_words) : std::nullopt},
                  stream);
    if (const float bound = policy_.clip_bound(); std::isfinite(bound)) {
      float* lost = tracks_dropped_ ? start_of(dropped_, 0) : nullptr;
      run(elements(), ClipResidual{.bound = bound, .residual = start_of(residual_, 0), .dropped = lost},
          clipped, stream);
    }
    entries_ += message_.entries;
    bitmap_steps_ += list ? 0 : 1;
    policy_.advance(message_);
  }

  void exchange(Stream stream) {
    if (!sizes_.all_finite()) return;
    for (int peer = 0; peer < transport_.ranks(); ++peer) {
      if (peer == transport_.rank()) continue;
      outgoing_[peer] = slot_of(transport_.rank()).slice(0, message_.words);
      incoming_[peer] = slot_of(peer).slice(0, sizes_.words()[peer]);
    }
    transport_.all_to_all(outgoing_, incoming_, stream);
    // A kernel's first launch may wait for the whole device, and so for a dead peer without a deadline.
    transport_.synchronize(stream);
  }

  void decode(std::span<const View> results, Stream stream) {
    if (sizes_.all_finite()) sum_messages(stream);
    for (std::size_t index = 0; index < results.size(); ++index) {
      const View& result = results[index];
      run(result.size, WriteResult{result.data, result.dtype, flat_from(index), scale_, !sizes_.all_finite()},
          scratch, stream);
    }
  }

  /// The tallies on the device: one that each use clears, and one for all clipping so far.
  static constexpr int scratch = 0;
  static constexpr int clipped = 1;
  static constexpr int slots = 2;
  static constexpr std::int64_t tally_bytes = sizeof(Tally);

  /// In rank order, so that all ranks get the same bits.
  void sum_messages(Stream stream) {
    received_.clear();
    for (int rank = 0; rank < transport_.ranks(); ++rank) {
      const std::int64_t words = sizes_.words()[rank];
      if (words > 0) received_.emplace_back(slot_of(rank).slice(0, words));
    }
    const auto is_bitmap = [&](const ConstView& message) { return message.size == policy_.bitmap_words(); };
    nd4j::DecodeOptions options;
    if (std::ranges::all_of(received_, is_bitmap)) options.format = nd4j::Format::bitmap;
    if (std::ranges::none_of(received_, is_bitmap)) options.format = nd4j::Format::threshold;
    zero(flat_, stream);
    if (!received_.empty()) codec_.decode(received_, flat_, options, stream);
  }

  template <class Step>
  void run(std::int64_t count, const Step step, int slot, Stream stream) const {
    if (count == 0) return;
    auto* total = static_cast<Tally*>(tally(slot).data);
    if (device_.is_cuda()) {
      gpu::tally_elements(device_, count, step, total, stream);
      return;
    }
    with_gradient_type(step.dtype, [=]<class T>(T /*type*/) {
      // Copies that no store can alias, so that the loop is vectorised.
      const Step local = step;
      Tally sum = *total;
      for (std::int64_t index = 0; index < count; ++index) local.template at<T>(index, sum);
      *total = sum;
    });
  }

  [[nodiscard]] Tally read(int slot, Stream stream) const {
    copy(tally(slot), on_host_.view(), stream);
    transport_.synchronize(stream);
    return *static_cast<const Tally*>(on_host_.view().data);
  }

  [[nodiscard]] std::int64_t elements() const { return starts_.back(); }
  [[nodiscard]] View tally(int slot) const { return tallies_.view().slice(slot * tally_bytes, tally_bytes); }
  [[nodiscard]] View slot_of(int rank) const {
    return messages_.slice(rank * policy_.bitmap_words(), policy_.bitmap_words());
  }
  [[nodiscard]] View part_of(const Buffer& all, std::size_t index) const {
    return all.view().slice(starts_[index], starts_[index + 1] - starts_[index]);
  }
  [[nodiscard]] float* flat_from(std::size_t index) const { return flat_.as<float>() + starts_[index]; }
  [[nodiscard]] float* start_of(const Buffer& all, std::size_t index) const {
    return all.view().as<float>() + starts_[index];
  }

  Transport& transport_;
  Meter& meter_;
  std::span<const TensorSpec> tensors_;
  std::string arrangement_text_;
  Route route_{.exchange = Exchange::gather, .across_nodes = Exchange::gather};
  Device device_;
  float scale_;
  bool tracks_dropped_;
  std::vector<std::int64_t> starts_;
  Nd4jPolicy policy_;
  nd4j::Codec codec_;
  MessageSizes sizes_;
  Buffer residual_;
  Buffer dropped_;
  BucketScratch scratch_;
  View flat_ = scratch_[0];  ///< The gradient until it is encoded, and then the sum of the messages.
  View messages_ = scratch_[1];
  Buffer tallies_;
  Buffer on_host_;
  std::vector<ConstView> outgoing_;
  std::vector<View> incoming_;
  std::vector<ConstView> received_;

  Nd4jPolicy::Message message_;
  bool finite_ = true;

  std::int64_t steps_ = 0;
  std::int64_t skipped_steps_ = 0;
  std::int64_t bitmap_steps_ = 0;
  std::int64_t entries_ = 0;
};

}  // namespace

std::unique_ptr<Scheme> make_nd4j_scheme(Transport& transport, Meter& meter,
                                         std::span<const TensorSpec> tensors, const SharerOptions& options) {
  return std::make_unique<Nd4jScheme>(transport, meter, tensors, options);
}

}  // namespace gradwire
