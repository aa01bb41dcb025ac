#include <ios>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "share/exchanges.hpp"
#include "share/handshake.hpp"
#include "share/rollback.hpp"
#include "share/route.hpp"

namespace gradwire {
namespace {

using native::Ledger;

/// An exchange, and then the bucket's verdict passed on to its segments and its step.
class WithVerdict final : public Exchanger {
 public:
  WithVerdict(const Station& station, const BucketSpec& bucket, std::unique_ptr<Exchanger> exchange)
      : station_(station), exchange_(std::move(exchange)) {
    const std::vector<int>& starts = station.arrangement.state_starts;
    std::vector<int> states;
    for (const std::size_t tensor : bucket.tensors) {
      for (int state = starts[tensor]; state < starts[tensor + 1]; ++state) states.push_back(state);
    }
    count_ = static_cast<int>(states.size());
    states_ = place_records(states, station.device());
  }

  void run(std::span<const View> gradients, Stream stream) override {
    exchange_->run(gradients, stream);
    run_pass(
        station_.device(),
        CloseBucket{count_ + 1, records_in<int>(states_), station_.ledger.memory().states, station_.verdict},
        stream);
  }

 private:
  const Station& station_;
  std::unique_ptr<Exchanger> exchange_;
  int count_ = 0;
  Buffer states_;
};

std::unique_ptr<Exchanger> make_exchange(const Station& station, const BucketSpec& bucket) {
  const Route& route = station.arrangement.route;
  if (route.exchange == Exchange::dense) return make_dense(station, bucket);
  auto across =
      route.across_nodes == Exchange::gather ? make_gather(station, bucket) : make_sharded(station, bucket);
  if (route.exchange != Exchange::two_level) return across;
  return make_two_level(station, bucket, std::move(across));
}

class NativeScheme final : public Scheme {
 public:
  NativeScheme(Transport& transport, Meter& meter, std::span<const TensorSpec> tensors,
               std::span<const int> nodes, const SharerOptions& options)
      : device_(transport.device()),
        arrangement_(tensors, nodes, transport.rank(), options),
        ledger_(device_, tensors, arrangement_.state_starts.back(), native_options(options)),
        verdict_(place_records(std::vector<Verdict>(2), device_)),
        loss_scale_(options.loss_scale ? options.loss_scale->as<float>() : nullptr),
        station_{transport,
                 meter,
                 tensors,
                 arrangement_,
                 ledger_,
                 records_in<Verdict>(verdict_),
                 native_options(options),
                 options.loss_scale.has_value()},
        arrangement_text_(concat("rank ", transport.rank(), " of ", transport.ranks(), ", lane ",
                                 arrangement_.node.me, " of ", arrangement_.node.size(), " in node ",
                                 arrangement_.across.me, ", ", name_of(route().exchange), " by ",
                                 name_of(route().across_nodes), ", ", describe_codec(options))) {
    if (route().exchange != Exchange::dense) ledger_.make_residuals();
    if (options.rollback || options.loss_scale) {
      rollback_.emplace(device_, ledger_, tensors, arrangement_.state_starts, station_.verdict,
                        station_.has_loss_scale);
    }
  }

  [[nodiscard]] const Route& route() const override { return arrangement_.route; }

  [[nodiscard]] Shard shard(std::size_t tensor, int rank) const override {
    const Piece piece = piece_of(arrangement_.pieces[tensor], rank);
    return {piece.first, piece.elements};
  }

  std::unique_ptr<Exchanger> make_exchanger(std::span<const std::size_t> tensors) override {
    BucketSpec bucket{tensors, hash_in<double>(empty_hash, {&station_.options.bits, 1})};
    for (const std::size_t index : tensors) {
      const TensorSpec& tensor = station_.tensors[index];
      bucket.hash = hash_in<std::int64_t>(hash_in<char>(bucket.hash, tensor.name), {&tensor.elements, 1});
    }
    return std::make_unique<WithVerdict>(station_, bucket, make_exchange(station_, bucket));
  }

  void open_step(Stream stream) override {
    if (loss_scale_ != nullptr) run_pass(device_, ReadLossScale{{}, station_.verdict, loss_scale_}, stream);
    if (rollback_) rollback_->open_step(stream);
  }

  void close_step(Stream stream) override {
    if (rollback_) rollback_->close_step(stream);
    run_pass(device_, CloseStep{{}, station_.verdict, ledger_.memory().totals}, stream);
  }

  void applied(std::variant<float, ConstView> factors, Stream stream) override {
    if (!rollback_) fail(ErrorCode::invalid_argument, "applied needs the option rollback");
    rollback_->report(factors, stream);
  }

  void roll_back(Stream stream) override {
    if (!rollback_) fail(ErrorCode::invalid_argument, "roll_back needs the option rollback");
    if (!rollback_->has_step()) fail(ErrorCode::invalid_argument, "there is no step to roll back");
    rollback_->report(0.0F, stream);
    rollback_->settle(stream);
  }

  void settle(Stream stream) override {
    if (rollback_) rollback_->settle(stream);
  }

  void give_back(std::size_t tensor, ConstView result, Stream stream) override {
    if (route().exchange == Exchange::reduce_scatter) {
      fail(ErrorCode::invalid_argument, "reduce-scatter cannot take a result back");
    }
    if (!ledger_.has_residuals()) make_residuals();
    const Piece lane = arrangement_.lane(tensor);
    const Stretch stretch{0, lane.first, lane.elements, 0, ledger_.residual_start(tensor) + lane.first};
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): this pass only reads.
    const View values{const_cast<void*>(result.data), result.size, result.dtype, result.device};
    run_pass(device_,
             GiveBack{station_.verdict + 1, station_.verdict, rollback_ ? rollback_->use_of(tensor) : nullptr,
                      static_cast<float>(arrangement_.node.size()), ledger_.memory().residuals},
             {&stretch, 1}, {&values, 1}, stream);
  }

  void check() override {
    const std::optional<native::TakenFault> fault = native::take_fault(*ledger_.memory().faults);
    if (!fault) return;
    if (fault->header) raise_disagreement(*fault->header, fault->message);
    // A decoder knows a message's place in its group, but not the rank that sent it.
    fail(ErrorCode::bad_message, "a peer's message is damaged: a tile contradicts its slot");
  }

  ConstView residual(std::size_t tensor) override {
    if (ledger_.has_residuals()) return ledger_.residual(tensor);
    const std::int64_t longest = std::ranges::max(station_.tensors, {}, &TensorSpec::elements).elements;
    if (zeros_.size() < longest) zeros_ = Buffer::zeros(device_, DType::float32, longest);
    return zeros_.view().slice(0, station_.tensors[tensor].elements);
  }

  ConstView dropped(std::size_t tensor) override { return ledger_.dropped(tensor); }

  void report(SharerStats& stats, Stream stream) override {
    stats.codec = ledger_.stats(stream);
    stats.codec.skipped_steps =
        static_cast<std::int64_t>(fetch_records<Verdict>(verdict_, stream).front().skipped_steps);
    if (route().exchange == Exchange::dense) stats.codec.density = 1;
    stats.steps = stats.codec.steps;
  }

  std::int64_t steps(Stream stream) override { return ledger_.steps(stream); }

  Snapshot snapshot(Stream stream) override {
    std::vector<native::Word> states = ledger_.stored_states(stream);
    const std::vector<float> usual = rollback_ ? rollback_->usual_factors(stream) : std::vector<float>();
    for (std::size_t index = 0; index < usual.size(); ++index) {
      if (first_word(index) == first_word(index + 1)) continue;
      states[first_word(index) + Ledger::spare_state_word] = bits_of(usual[index]);
    }
    Snapshot snapshot{.codec = "native", .arrangement = arrangement_text_, .lanes = arrangement_.node.size()};
    for (std::size_t index = 0; index < station_.tensors.size(); ++index) {
      const Piece lane = arrangement_.lane(index);
      snapshot.tensors.push_back(
          {.name = station_.tensors[index].name,
           .elements = station_.tensors[index].elements,
           .residual = ledger_.has_residuals() ? ledger_.residual(index) : View{},
           .dropped = ledger_.tracks_dropped() ? ledger_.dropped(index) : View{},
           .lane = {lane.first, lane.elements},
           .history = {states.begin() + first_word(index), states.begin() + first_word(index + 1)}});
    }
    return snapshot;
  }

  void check_histories(const Snapshot& loaded) const override {
    static_cast<void>(states_of(loaded));
    static_cast<void>(usual_factors_of(loaded));
  }

  void resume(const Snapshot& loaded, Stream stream) override {
    ledger_.restore_states(states_of(loaded), stream);
    if (rollback_) rollback_->resume(usual_factors_of(loaded), stream);
  }

  void make_residuals() override {
    ledger_.make_residuals();
    if (rollback_) rollback_->make_room();
  }

 private:
  /// The histories must have passed states_of.
  [[nodiscard]] static std::vector<float> usual_factors_of(const Snapshot& loaded) {
    std::vector<float> factors;
    for (const TensorSnapshot& tensor : loaded.tensors) {
      const float usual = tensor.history.empty() ? 0 : float_of(tensor.history[Ledger::spare_state_word]);
      if (usual != 0 && !native::is_step(usual)) {
        fail(ErrorCode::bad_message, "the checkpoint's history of \"", tensor.name, "\" has the factor ",
             usual);
      }
      factors.push_back(usual);
    }
    return factors;
  }

  [[nodiscard]] std::vector<native::SegmentState> states_of(const Snapshot& loaded) const {
    std::vector<native::Word> states(first_word(station_.tensors.size()));
    for (std::size_t index = 0; index < loaded.tensors.size(); ++index) {
      const std::vector<native::Word>& history = loaded.tensors[index].history;
      if (!history.empty() && std::ssize(history) != first_word(index + 1) - first_word(index)) {
        fail(ErrorCode::bad_message, "the checkpoint's history of \"", loaded.tensors[index].name,
             "\" does not fit its arrangement");
      }
      std::ranges::copy(history, states.begin() + first_word(index));
    }
    return Ledger::parse_states(states, arrangement_.state_tiles);
  }

  [[nodiscard]] std::ptrdiff_t first_word(std::size_t tensor) const {
    return arrangement_.state_starts[tensor] * std::ptrdiff_t{Ledger::stored_state_words};
  }

  [[noreturn]] void raise_disagreement(const native::HeaderVerdict& verdict, int rank) const {
    if (verdict.fault != native::HeaderFault::layout) {
      native::raise_header_fault(verdict, rank, arrangement_.across.ranks.front());
    }
    if (verdict.found == 0) {
      fail(ErrorCode::mismatch, "rank ", rank, " met a rank that is at another bucket or step");
    }
    fail(ErrorCode::mismatch, "rank ", rank, " is at another bucket or step than rank ",
         station_.transport.rank(), ": its mark is ", std::hex, verdict.found, ", not ", verdict.expected);
  }

  Device device_;
  Arrangement arrangement_;
  Ledger ledger_;
  Buffer verdict_;  ///< The steps', and a spare.
  const float* loss_scale_;
  Station station_;
  std::string arrangement_text_;
  std::optional<Rollback> rollback_;
  Buffer zeros_;  ///< Made when a residual that is not held is first asked for.
};

}  // namespace

std::unique_ptr<Scheme> make_native_scheme(Transport& transport, Meter& meter,
                                           std::span<const TensorSpec> tensors, std::span<const int> nodes,
                                           const SharerOptions& options) {
  return std::make_unique<NativeScheme>(transport, meter, tensors, nodes, options);
}

}  // namespace gradwire
