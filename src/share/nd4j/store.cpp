#include "share/residual_store.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/streams.hpp"
#include "memory/records.hpp"
#include "share/nd4j/ops.hpp"
#include "share/nd4j/policy.hpp"
#include "share/nd4j/sizes.hpp"

namespace gradwire {
namespace {

std::vector<std::int64_t> starts_of(std::span<const TensorSpec> tensors) {
  std::vector<std::int64_t> starts{0};
  for (const TensorSpec& tensor : tensors) starts.push_back(starts.back() + tensor.elements);
  return starts;
}

/// The tensors are one flat vector with one threshold. No state changes until every rank has announced its
/// message, so a step that is skipped or refused leaves no trace in the residual or the threshold.
class Nd4jStore final : public ResidualStore {
 public:
  Nd4jStore(Device device, std::span<const TensorSpec> tensors, const Nd4jOptions& nd4j,
            const SharerOptions& options)
      : device_(device),
        tensors_(tensors),
        sums_(nd4j.sum),
        tracks_dropped_(options.track_dropped),
        starts_(starts_of(tensors)),
        policy_(nd4j, elements()),
        codec_(device_, elements(), {.threads = options.threads}),
        residual_(Buffer::zeros(device_, DType::float32, elements())),
        dropped_(Buffer::zeros(device_, DType::float32, tracks_dropped_ ? elements() : 0)),
        tallies_(Buffer::zeros(device_, DType::uint8, tally_bytes * tallies)),
        on_host_(Buffer::on_host(device_, DType::uint8, tally_bytes)) {}

  void follow(const RankPlan& plan) override { transport_ = plan.transport.get(); }

  std::unique_ptr<Exchanger> make_exchanger(std::span<const std::size_t> tensors, const Terms& /*terms*/,
                                            PhaseTimer& timer) override {
    if (tensors.size() != tensors_.size() || !std::ranges::is_sorted(tensors)) {
      fail(ErrorCode::invalid_argument, "with the nd4j codec a bucket must hold all tensors, in their order");
    }
    return std::make_unique<Whole>(*this, timer);
  }

  void applied(Factors /*factors*/, Stream /*stream*/) override {
    fail(ErrorCode::invalid_argument, "the nd4j codec cannot follow how a result was applied");
  }
  void roll_back(Stream /*stream*/) override {
    fail(ErrorCode::invalid_argument, "the nd4j codec cannot roll back a step that was finite");
  }
  void give_back(std::size_t /*tensor*/, ConstView /*result*/, Stream /*stream*/) override {
    fail(ErrorCode::invalid_argument, "the nd4j codec cannot take a result back");
  }

  void check() override { codec_.check(); }

  ConstView residual(std::size_t index, Stream /*stream*/) override { return part_of(residual_, index); }

  ConstView dropped(std::size_t index) override {
    if (!tracks_dropped_) fail(ErrorCode::invalid_argument, "dropped() needs the option track_dropped");
    return part_of(dropped_, index);
  }

  void report(SharerStats& stats, Stream stream) override {
    zero(tally(scratch), stream);
    run(elements(), SumSquares{.values = start_of(residual_, 0)}, scratch, stream);
    const std::vector<Tally> totals = fetch_records<Tally>(tallies_, stream);
    const double offered = static_cast<double>(elements()) * static_cast<double>(steps_ - skipped_steps_);
    stats.steps = steps_;
    stats.codec = {.steps = steps_,
                   .skipped_steps = skipped_steps_,
                   .density = offered > 0 ? static_cast<double>(entries_) / offered : 0,
                   .dropped_norm = std::sqrt(totals[clipped].squares),
                   .residual_norm = std::sqrt(totals[scratch].squares)};
    stats.nd4j_threshold = policy_.threshold();
    stats.nd4j_bitmap_steps = bitmap_steps_;
  }

  std::int64_t steps(Stream /*stream*/) override { return steps_ + foreign_steps_; }

  std::vector<float> usual_factors(Stream /*stream*/) override { return std::vector<float>(tensors_.size()); }

  Snapshot snapshot(Stream /*stream*/) override {
    Snapshot snapshot{.codec = "nd4j", .history = policy_.history()};
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      snapshot.tensors.push_back({.name = tensors_[index].name,
                                  .elements = tensors_[index].elements,
                                  .residual = part_of(residual_, index),
                                  .dropped = tracks_dropped_ ? part_of(dropped_, index) : View{},
                                  .stripe = {0, tensors_[index].elements}});
    }
    return snapshot;
  }

  void check_histories(const Snapshot& loaded) const override { Nd4jPolicy(policy_).resume(loaded.history); }

  void resume(const Snapshot& loaded, Stream /*stream*/) override { policy_.resume(loaded.history); }

  void begin_step(Stream /*stream*/) override {
    steps_at_begin_ = steps_;
    failed_after_encoding_ = false;
  }
  void abandon_step(Stream /*stream*/) override { failed_after_encoding_ = steps_ != steps_at_begin_; }

  /// A step waits for its own collectives, so one that has returned cannot fail later.
  LastStep close_step(bool /*failed*/, Stream stream) override {
    return {.number = steps(stream),
            .is_open = failed_after_encoding_,
            .can_undo = !failed_after_encoding_,
            .factors = std::vector<float>(tensors_.size(), NAN)};
  }

  void forget(Stream stream) override { zero(residual_.view(), stream); }

  void adopt(const CommonState& /*common*/, std::int64_t group_steps, Stream stream) override {
    synchronize(device_, stream);
    foreign_steps_ = group_steps - steps_;
    failed_after_encoding_ = false;
  }

 private:
  /// Exchanges all tensors at once. Sizes vary, so the ranks first announce theirs.
  class Whole final : public Exchanger {
   public:
    Whole(Nd4jStore& store, PhaseTimer& timer)
        : store_(store),
          transport_(*store.transport_),
          timer_(timer),
          sizes_(transport_),
          flat_(Buffer::zeros(store.device_, DType::float32, store.elements())),
          messages_(Buffer::zeros(store.device_, DType::int32, transport_.ranks() * most_words())),
          outgoing_(static_cast<std::size_t>(transport_.ranks())),
          incoming_(outgoing_.size()) {
      received_.reserve(outgoing_.size());
      transport_.reserve(2 * messages_.view().bytes());
    }

    void run(std::span<const View> gradients, Stream stream) override {
      const TraceRange range = timer_.begin_bucket(store_.elements(), stream);
      const Nd4jPolicy::Message& mine = store_.message_;
      timer_.time(Phase::encode, stream, [&] { store_.survey(gradients, flat_.view(), stream); });
      timer_.time(Phase::exchange, stream,
                  [&] { sizes_.exchange(store_.steps(stream), mine.words, store_.finite_, store_.policy_); },
                  {.bytes_sent = sizes_.bytes_sent()});
      const bool finite = sizes_.all_finite();
      timer_.time(Phase::encode, stream,
                  [&] { store_.encode(finite, flat_.view(), slot_of(transport_.rank()), stream); });
      const std::int64_t words = finite ? mine.words * (transport_.ranks() - 1) : 0;
      timer_.time(Phase::exchange, stream,
                  [&] {
                    if (finite) exchange(stream);
                  },
                  {.bytes_sent = words * std::int64_t{sizeof(std::int32_t)}});
      timer_.time(Phase::decode, stream, [&] { decode(gradients, stream); });
    }

   private:
    void exchange(Stream stream) {
      for (int peer = 0; peer < transport_.ranks(); ++peer) {
        if (peer == transport_.rank()) continue;
        outgoing_[peer] = slot_of(transport_.rank()).slice(0, store_.message_.words);
        incoming_[peer] = slot_of(peer).slice(0, sizes_.words()[peer]);
      }
      transport_.all_to_all(outgoing_, incoming_, stream);
      // A kernel's first launch may wait for the whole device, and so for a dead peer without a deadline.
      transport_.synchronize(stream);
    }

    void decode(std::span<const View> results, Stream stream) {
      if (sizes_.all_finite()) sum_messages(stream);
      const float scale = store_.sums_ ? 1 : 1.0F / static_cast<float>(transport_.ranks());
      for (std::size_t index = 0; index < results.size(); ++index) {
        const View& result = results[index];
        const float* sums = flat_.view().as<float>() + store_.starts_[index];
        store_.run(result.size, WriteResult{result.data, result.dtype, sums, scale, !sizes_.all_finite()},
                   scratch, stream);
      }
    }

    /// Adds the messages in rank order, so that all ranks get the same bits.
    void sum_messages(Stream stream) {
      received_.clear();
      for (int rank = 0; rank < transport_.ranks(); ++rank) {
        const std::int64_t words = sizes_.words()[rank];
        if (words > 0) received_.emplace_back(slot_of(rank).slice(0, words));
      }
      const auto is_bitmap = [&](const ConstView& message) { return message.size == most_words(); };
      nd4j::DecodeOptions options;
      if (std::ranges::all_of(received_, is_bitmap)) options.format = nd4j::Format::bitmap;
      if (std::ranges::none_of(received_, is_bitmap)) options.format = nd4j::Format::threshold;
      zero(flat_.view(), stream);
      if (!received_.empty()) store_.codec_.decode(received_, flat_.view(), options, stream);
    }

    [[nodiscard]] std::int64_t most_words() const { return store_.policy_.bitmap_words(); }
    [[nodiscard]] View slot_of(int rank) const {
      return messages_.view().slice(rank * most_words(), most_words());
    }

    Nd4jStore& store_;
    Transport& transport_;
    PhaseTimer& timer_;
    MessageSizes sizes_;
    Buffer flat_;  ///< It holds the gradient until that is encoded, and then the sum of the messages.
    Buffer messages_;
    std::vector<ConstView> outgoing_;
    std::vector<View> incoming_;
    std::vector<ConstView> received_;
  };

  /// Copies the gradients into `flat`, and chooses this step's message.
  void survey(std::span<const View> gradients, View flat, Stream stream) {
    if (device_.is_cuda() && gpu::is_capturing(device_, stream)) {
      fail(ErrorCode::invalid_argument, "the nd4j codec waits for its sizes, so a CUDA graph cannot hold it");
    }
    zero(tally(scratch), stream);
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const View& gradient = gradients[index];
      run(gradient.size,
          SurveyGradient{gradient.data, gradient.dtype, start_of(residual_, index), policy_.threshold(),
                         flat.as<float>() + starts_[index]},
          scratch, stream);
    }
    copy(tally(scratch), on_host_.view(), stream);
    transport_->synchronize(stream);
    const Tally found = *static_cast<const Tally*>(on_host_.view().data);
    codec_.check();
    finite_ = found.not_finite == 0;
    message_ = policy_.choose(found.hits, found.half_hits);
  }

  void encode(bool all_finite, View flat, View message, Stream stream) {
    ++steps_;
    if (!all_finite) {
      ++skipped_steps_;
      if (tracks_dropped_) {
        run(elements(), DropGradient{.flat = flat.as<float>(), .dropped = start_of(dropped_, 0)}, scratch,
            stream);
      }
      return;
    }
    // Even with nothing to send, this adds the gradient to the residual. The limit only bounds the room.
    const bool list = message_.format == nd4j::Format::threshold;
    codec_.encode(residual_.view(), flat, message,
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

  /// The tallies on the device: one that each use clears, and one for all clipping so far.
  static constexpr int scratch = 0;
  static constexpr int clipped = 1;
  static constexpr int tallies = 2;
  static constexpr std::int64_t tally_bytes = sizeof(Tally);

  template <class Op>
  void run(std::int64_t count, const Op op, int which, Stream stream) const {
    if (count == 0) return;
    auto* total = static_cast<Tally*>(tally(which).data);
    if (device_.is_cuda()) {
      gpu::tally_elements(device_, count, op, total, stream);
      return;
    }
    with_gradient_type(op.dtype, [=]<class T>(T /*type*/) {
      // Copies that no store can alias, so that the loop is vectorised.
      const Op local = op;
      Tally sum = *total;
      for (std::int64_t index = 0; index < count; ++index) local.template at<T>(index, sum);
      *total = sum;
    });
  }

  [[nodiscard]] std::int64_t elements() const { return starts_.back(); }
  [[nodiscard]] View tally(int which) const {
    return tallies_.view().slice(which * tally_bytes, tally_bytes);
  }
  [[nodiscard]] View part_of(const Buffer& all, std::size_t index) const {
    return all.view().slice(starts_[index], starts_[index + 1] - starts_[index]);
  }
  [[nodiscard]] float* start_of(const Buffer& all, std::size_t index) const {
    return all.view().as<float>() + starts_[index];
  }

  Device device_;
  std::span<const TensorSpec> tensors_;
  Transport* transport_ = nullptr;
  bool sums_;
  bool tracks_dropped_;
  std::vector<std::int64_t> starts_;
  Nd4jPolicy policy_;
  nd4j::Codec codec_;
  Buffer residual_;
  Buffer dropped_;
  Buffer tallies_;
  Buffer on_host_;

  Nd4jPolicy::Message message_;
  bool finite_ = true;

  std::int64_t steps_ = 0;
  std::int64_t foreign_steps_ = 0;  ///< By how much the group's count exceeds that.
  std::int64_t steps_at_begin_ = 0;
  bool failed_after_encoding_ = false;
  std::int64_t skipped_steps_ = 0;
  std::int64_t bitmap_steps_ = 0;
  std::int64_t entries_ = 0;
};

}  // namespace

std::unique_ptr<ResidualStore> make_nd4j_store(Device device, std::span<const TensorSpec> tensors,
                                               const Nd4jOptions& nd4j, const SharerOptions& options) {
  return std::make_unique<Nd4jStore>(device, tensors, nd4j, options);
}

}  // namespace gradwire
