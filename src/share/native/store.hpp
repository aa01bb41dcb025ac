#pragma once

#include "encode/encoder_storage.hpp"
#include "encode/message_coder.hpp"
#include "memory/records.hpp"
#include "share/packing/residuals.hpp"
#include "share/residual_store.hpp"
#include "share/shaping/stage.hpp"

namespace gradwire {

/// The native codec's residuals, segment histories and shaping, and with rollback a copy from before the last
/// step. Exchangers change them only through BucketResiduals. All that it decides about a step is decided on
/// the device.
class NativeStore final : public ResidualStore {
 public:
  NativeStore(Device device, std::span<const TensorSpec> tensors, const SharerOptions& options);

  void follow(const RankPlan& plan) override;
  std::unique_ptr<Exchanger> make_exchanger(std::span<const std::size_t> tensors, const Terms& terms,
                                            PhaseTimer& timer) override;
  void rest(bool rests) override { will_rest_ = rests; }
  void begin_step(Stream stream) override;
  void end_step(Stream stream) override;
  void abandon_step(Stream stream) override;
  void applied(Factors factors, Stream stream) override;
  void roll_back(Stream stream) override;
  void give_back(std::size_t tensor, ConstView result, Stream stream) override;
  void settle(Stream stream) override;
  void check() override;
  ConstView residual(std::size_t tensor, Stream stream) override;
  ConstView dropped(std::size_t tensor) override { return storage_.dropped(tensor); }
  void report(SharerStats& stats, Stream stream) override;
  std::int64_t steps(Stream stream) override { return storage_.steps(stream); }
  std::vector<float> usual_factors(Stream stream) override;
  std::vector<native::SegmentHistory> histories(Stream stream) override;
  Health health(std::span<const double> tensor_bits, Stream stream) override;
  Snapshot snapshot(Stream stream) override;
  void resume(const Snapshot& loaded, Stream stream) override;
  void check_histories(const Snapshot& loaded) const override;
  void add_residuals(Snapshot& snapshot) override;
  LastStep close_step(bool failed, Stream stream) override;
  CommonState common_state(Stream stream) override;
  void reapply(std::span<const float> factors, Stream stream) override;
  void forget(Stream stream) override;
  void adopt(const CommonState& common, std::int64_t group_steps, Stream stream) override;
  void move_to(const RankPlan& plan, const CommonState& common, Stream stream) override;

  // The rest is for exchangers.
  [[nodiscard]] const TensorSpec& tensor(std::size_t index) const { return tensors_[index]; }
  [[nodiscard]] StepStatus* status() const { return records_in<StepStatus>(statuses_); }
  [[nodiscard]] native::Faults* faults() const { return storage_.memory().faults; }
  [[nodiscard]] Stamp stamp(std::uint64_t hash) const { return {hash, storage_.memory().totals, status()}; }

  /// `tensors` holds the bucket's indices as int32.
  void end_bucket(ConstView tensors, Stream stream) const;

 private:
  friend class BucketResiduals;

  struct Parsed {
    std::vector<native::SegmentHistory> histories;
    std::vector<ResultUse> uses;
  };

  /// `coded` is an index into Allotment::coded.
  [[nodiscard]] std::int64_t padded_length(std::size_t coded) const {
    return starts_[coded + 1] - starts_[coded];
  }
  [[nodiscard]] bool has_residuals() const {
    return packed_ ? packed_->are_made() : storage_.has_residuals();
  }
  void make_residuals();
  /// Room for a tensor's values and padding, until the next call or step.
  [[nodiscard]] View lend(std::size_t tensor);
  /// In stream order. Calls change(values) with a tensor's residual, and keeps what that leaves there.
  template <class Change>
  void edit_residual(std::size_t tensor, Stream stream, Change change) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the store's own memory.
    auto* values = const_cast<float*>(residual(tensor, stream).as<float>());
    change(view_of(values, tensors_[tensor].elements, device_));
    if (packed_) packed_->pack(packed_->only(tensor), values, stream);
  }
  /// Gives the snapshot the residuals. Packed ones get a copy in host memory, which it leaves unwritten.
  void place_residuals(Snapshot& snapshot) const;
  [[nodiscard]] std::vector<double> residual_norms(Stream stream);
  void blend(ChooseBlends::Moment moment, Stream stream);
  // These two do the pass that `uses` ask for; see BlendOp. `values` may be null.
  void blend_residuals(const ResultUse* uses, Stream stream) const;
  void blend_array(float* values, const Buffer& before, const ResultUse* uses, Stream stream) const;
  void settle_as(const std::vector<ResultUse>& uses, Stream stream);
  [[nodiscard]] Parsed parse_histories(const Snapshot& loaded) const;

  Device device_;
  std::span<const TensorSpec> tensors_;
  CodecOptions options_;
  const float* loss_scale_;
  const RankPlan* plan_ = nullptr;
  /// Of the storage's residuals, then of the sides' in its scratch elements, and last their end.
  std::vector<std::int64_t> starts_;
  native::EncoderStorage storage_;
  std::optional<packing::Residuals> packed_;  ///< If it is there, the storage never gets residuals.
  std::optional<shaping::State> shaping_;
  std::shared_ptr<const shaping::Runner> runner_;
  mutable ScratchPool scratch_;
  mutable ScratchPool unpacked_;
  Buffer statuses_;  ///< Two records: the step's, and a dummy that give_back may write.
  Buffer history_starts_;
  std::shared_ptr<const Buffer> lent_;

  bool has_rollback_;
  bool has_step_ = false;
  bool abandoned_ = false;          ///< The last step that began did not end, and is not counted.
  std::int64_t foreign_steps_ = 0;  ///< By how much the group's count of steps exceeds this rank's own.
  bool ever_applied_ = false;       ///< It is never cleared, since a CUDA graph may replay the call.
  bool just_applied_ = false;
  bool will_rest_ = false;
  bool resting_ = false;  ///< The buckets of this step, or of the last, leave the residuals alone.
  Buffer uses_;
  Buffer uses_before_;  ///< Those of the step before the last, for a peer that has not finished that one.
  Buffer chunks_;
  Buffer residuals_before_;
  Buffer dropped_before_;
  Buffer histories_before_;
  Buffer saved_totals_;
};

}  // namespace gradwire
