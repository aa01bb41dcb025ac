#include "share/native/store.hpp"

#include <cmath>
#include <ios>

#include "core/fail.hpp"
#include "share/native/exchanger.hpp"

namespace gradwire {
namespace {

using Moment = ChooseBlends::Moment;

std::vector<BlendChunk> chunks_of(const native::EncoderStorage& storage,
                                  std::span<const TensorSpec> tensors) {
  std::vector<BlendChunk> chunks;
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    add_chunks(chunks, storage.residual_start(tensor), tensors[tensor].elements, tensor);
  }
  return chunks;
}

std::vector<std::int64_t> coded_starts(std::span<const TensorSpec> tensors, bool shaped) {
  std::vector<std::int64_t> starts = native::residual_starts(tensors);
  for (const TensorSpec& tensor : tensors) {
    starts.push_back(starts.back() + (shaped ? shaping::scratch_elements(shaping::Geometry(tensor)) : 0));
  }
  return starts;
}

}  // namespace

NativeStore::NativeStore(Device device, std::span<const TensorSpec> tensors, const SharerOptions& options)
    : device_(device),
      tensors_(tensors),
      options_(native_options(options)),
      loss_scale_(options.loss_scale ? options.loss_scale->as<float>() : nullptr),
      starts_(coded_starts(tensors, may_shape(options))),
      storage_(device, tensors, 0, options_, starts_.back() - starts_[tensors.size()]),
      scratch_(device),
      unpacked_(device),
      statuses_(place_records(std::vector<StepStatus>(2), device)),
      has_rollback_(options.rollback || options.loss_scale) {
  if (options.pack_residuals && options.exchange != Exchange::dense) {
    std::vector<std::int64_t> lengths(tensors.size());
    for (std::size_t tensor = 0; tensor < lengths.size(); ++tensor) lengths[tensor] = padded_length(tensor);
    packed_.emplace(device, lengths, has_rollback_, options.threads);
  }
  if (!has_rollback_) return;
  uses_ = place_records(std::vector<ResultUse>(tensors.size()), device);
  uses_before_ = place_records(std::vector<ResultUse>(tensors.size()), device);
  chunks_ = place_records(chunks_of(storage_, tensors), device);
  dropped_before_ =
      Buffer::zeros(device, DType::float32, options.track_dropped ? storage_.padded_elements() : 0);
  saved_totals_ = place_records(std::vector<SavedTotals>(1), device);
}

void NativeStore::follow(const RankPlan& plan) {
  if (plan.route.exchange != Exchange::dense) make_residuals();
  const int histories = plan.history_starts.back();
  Buffer starts = place_records(plan.history_starts, device_);
  Buffer before = place_records(std::vector<native::SegmentHistory>(has_rollback_ ? histories : 0), device_);
  std::optional<shaping::State> fresh;
  if (plan.route.shaped && !shaping_) {
    fresh.emplace(device_, tensors_);
    runner_ = shaping::make_runner(device_, options_.threads);
  }
  storage_.reset_histories(histories);
  if (fresh || !plan.route.shaped) shaping_ = std::move(fresh);
  history_starts_ = std::move(starts);
  histories_before_ = std::move(before);
  plan_ = &plan;
}

void NativeStore::make_residuals() {
  if (has_residuals()) return;
  if (packed_) {
    packed_->make();
    return;
  }
  residuals_before_ = Buffer::zeros(device_, DType::float32, has_rollback_ ? storage_.padded_elements() : 0);
  storage_.make_residuals();
}

std::unique_ptr<Exchanger> NativeStore::make_exchanger(std::span<const std::size_t> tensors,
                                                       const Terms& terms, PhaseTimer& timer) {
  // Packed, it would keep the scratch of buckets that are gone. Unpacked, a view of it must stay valid.
  if (packed_) lent_.reset();
  return make_native_exchanger(*this, *plan_, terms, timer, tensors);
}

void NativeStore::begin_step(Stream stream) {
  if (loss_scale_ != nullptr) launch_op(device_, ReadLossScale{{}, status(), loss_scale_}, stream);
  resting_ = will_rest_;
  abandoned_ = false;
  if (!has_rollback_) return;
  blend(Moment::before_step, stream);
  if (shaping_ && !resting_ && !packed_) zero(storage_.scratch(), stream);
  // Undoing a segment's first step erases its history, and the host cannot tell. So the coders must look.
  storage_.note_reset();
  has_step_ = true;
  just_applied_ = false;
}

void NativeStore::end_bucket(ConstView tensors, Stream stream) const {
  launch_op(device_,
            EndBucket{static_cast<int>(tensors.size), tensors.as<std::int32_t>(),
                      records_in<int>(history_starts_), storage_.memory().histories, status()},
            stream);
}

void NativeStore::end_step(Stream stream) {
  if (has_rollback_) blend(Moment::after_step, stream);
  launch_op(device_, EndStep{{}, status(), storage_.memory().totals}, stream);
}

void NativeStore::abandon_step(Stream stream) {
  abandoned_ = true;
  if (has_rollback_) blend(Moment::after_failure, stream);
  launch_op(device_, EndStep{{}, status(), nullptr}, stream);
}

void NativeStore::applied(Factors factors, Stream stream) {
  if (!has_rollback_) fail(ErrorCode::invalid_argument, "applied needs the option rollback");
  ReportFactors op{.count = static_cast<int>(tensors_.size()), .uses = records_in<ResultUse>(uses_)};
  if (const ConstView* view = std::get_if<ConstView>(&factors)) {
    op.factors = view->as<float>();
    op.one_each = view->size > 1;
  } else {
    op.value = std::get<float>(factors);
  }
  launch_op(device_, op, stream);
  ever_applied_ = true;
  just_applied_ = true;
}

void NativeStore::roll_back(Stream stream) {
  if (!has_rollback_) fail(ErrorCode::invalid_argument, "roll_back needs the option rollback");
  if (!has_step_) fail(ErrorCode::invalid_argument, "there is no step to roll back");
  applied(0.0F, stream);
  settle(stream);
}

void NativeStore::settle(Stream stream) {
  if (ever_applied_) blend(Moment::between_steps, stream);
  just_applied_ = false;
}

void NativeStore::blend(Moment moment, Stream stream) {
  const native::CodecMemory& memory = storage_.memory();
  auto* uses = records_in<ResultUse>(uses_);
  launch_op(device_,
            ChooseBlends{static_cast<int>(tensors_.size()), moment, loss_scale_ != nullptr, resting_, uses,
                         records_in<ResultUse>(uses_before_), records_in<int>(history_starts_),
                         memory.histories, records_in<native::SegmentHistory>(histories_before_), status(),
                         memory.totals, records_in<SavedTotals>(saved_totals_)},
            stream);
  blend_array(memory.dropped, dropped_before_, uses, stream);
  blend_residuals(uses, stream);
  if (shaping_) launch_op(device_, shaping_->follow(uses), stream);
}

void NativeStore::blend_residuals(const ResultUse* uses, Stream stream) const {
  if (packed_ && has_residuals()) packed_->blend(uses, stream);
  blend_array(storage_.memory().residuals, residuals_before_, uses, stream);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the operation writes through it.
void NativeStore::blend_array(float* values, const Buffer& before, const ResultUse* uses,
                              Stream stream) const {
  if (values == nullptr) return;
  const std::int64_t chunks = chunks_.size() / std::int64_t{sizeof(BlendChunk)};
  launch_op(device_,
            BlendOp{records_in<BlendChunk>(chunks_), chunks, uses, values, records_in<float>(before)},
            stream);
}

void NativeStore::give_back(std::size_t tensor, ConstView result, Stream stream) {
  if (plan_->route.exchange == Exchange::reduce_scatter) {
    fail(ErrorCode::invalid_argument, "reduce-scatter cannot take a result back");
  }
  make_residuals();
  if (just_applied_) settle(stream);  // Otherwise the factor would scale what is given back.
  resting_ = false;
  const OwnedRange stripe = plan_->stripe(tensor);
  const ViewRange range{0, stripe.first, stripe.elements, 0, stripe.first};
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): this operation only reads.
  const View values{const_cast<void*>(result.data), result.size, result.dtype, result.device};
  const ResultUse* use = has_rollback_ ? records_in<ResultUse>(uses_) + tensor : nullptr;
  edit_residual(tensor, stream, [&](View owed) {
    launch_op(device_,
              GiveBack{status() + 1, status(), use, static_cast<float>(plan_->node.size()), owed.as<float>()},
              {&range, 1}, {&values, 1}, stream);
  });
}

void NativeStore::check() {
  const std::optional<native::TakenFault> fault = native::take_fault(*faults());
  if (!fault) return;
  // This error names no rank, since the decoder knows only the message's index.
  if (!fault->header)
    fail(ErrorCode::bad_message, "a peer's message is damaged: a tile contradicts its slot");
  const native::HeaderCheck& header = *fault->header;
  const int rank = fault->message;
  if (header.fault != native::HeaderFault::layout) {
    native::raise_header_fault(header, rank, plan_->across.ranks.front());
  }
  if (header.found == 0) {
    fail(ErrorCode::mismatch, "rank ", rank, " met a rank that is at another bucket or step");
  }
  fail(ErrorCode::mismatch, "rank ", rank, " is at another bucket or step than rank ",
       plan_->transport->rank(), ": its mark is ", std::hex, header.found, ", not ", header.expected);
}

View NativeStore::lend(std::size_t tensor) {
  // All tensors get the same buffer, so reading one after the other allocates once at most.
  const auto longest = std::ranges::max_element(tensors_, {}, &TensorSpec::elements);
  lent_ = unpacked_.floats(padded_length(longest - tensors_.begin()));
  return lent_->view().slice(0, padded_length(tensor));
}

ConstView NativeStore::residual(std::size_t tensor, Stream stream) {
  if (storage_.has_residuals()) return storage_.residual(tensor);
  const View values = lend(tensor);
  if (packed_ && has_residuals()) {
    packed_->unpack(packed_->only(tensor), values.as<float>(), stream);
  } else {
    zero(values, stream);
    synchronize(device_, stream);  // Without packing, the caller may read on any stream.
  }
  return values.slice(0, tensors_[tensor].elements);
}

std::vector<double> NativeStore::residual_norms(Stream stream) {
  std::vector<double> norms(tensors_.size());
  for (std::size_t tensor = 0; tensor < norms.size() && has_residuals(); ++tensor) {
    norms[tensor] = storage_.norm_of(residual(tensor, stream), stream);
  }
  return norms;
}

void NativeStore::report(SharerStats& stats, Stream stream) {
  stats.codec = storage_.stats(stream);
  if (packed_) {
    for (const double norm : residual_norms(stream))
      stats.codec.residual_norm = std::hypot(stats.codec.residual_norm, norm);
  }
  stats.codec.skipped_steps =
      static_cast<std::int64_t>(fetch_records<StepStatus>(statuses_, stream).front().skipped_steps);
  stats.codec.steps -= foreign_steps_;
  stats.steps = stats.codec.steps;
}

std::vector<native::SegmentHistory> NativeStore::histories(Stream stream) {
  const auto bytes = static_cast<std::int64_t>(plan_->history_tiles.size() * sizeof(native::SegmentHistory));
  const View all{storage_.memory().histories, bytes, DType::uint8, device_};
  return fetch_records<native::SegmentHistory>(Buffer::borrowed(all), stream);
}

Health NativeStore::health(std::span<const double> tensor_bits, Stream stream) {
  return shaping_.value().health(residual_norms(stream), tensor_bits, stream);
}

std::unique_ptr<ResidualStore> make_native_store(Device device, std::span<const TensorSpec> tensors,
                                                 const SharerOptions& options) {
  return std::make_unique<NativeStore>(device, tensors, options);
}

}  // namespace gradwire
