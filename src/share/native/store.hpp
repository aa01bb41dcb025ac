#pragma once

#include "encode/encoder_storage.hpp"
#include "encode/message_coder.hpp"
#include "memory/records.hpp"
#include "share/residual_store.hpp"
#include "share/shaping/stage.hpp"

namespace gradwire {

/// The native codec's residuals, segment histories and shaping, and with rollback a copy from before the last
/// step. Exchangers change them only through the coders and the operations that it makes. All that it decides
/// about a step is decided on the device.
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
  ConstView residual(std::size_t tensor) override;
  ConstView dropped(std::size_t tensor) override { return storage_.dropped(tensor); }
  void report(SharerStats& stats, Stream stream) override;
  std::int64_t steps(Stream stream) override { return storage_.steps(stream); }
  std::vector<float> usual_factors(Stream stream) override;
  std::vector<native::SegmentHistory> histories(Stream stream) override;
  Health health(Stream stream) override;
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
  /// `coded` is an index into Allotment::coded.
  [[nodiscard]] std::int64_t residual_start(std::size_t coded) const {
    if (coded < tensors_.size()) return storage_.residual_start(coded);
    return storage_.padded_elements() + side_starts_[coded - tensors_.size()];
  }
  [[nodiscard]] StepStatus* status() const { return records_in<StepStatus>(statuses_); }
  [[nodiscard]] native::Faults* faults() const { return storage_.memory().faults; }
  [[nodiscard]] Stamp stamp(std::uint64_t hash) const { return {hash, storage_.memory().totals, status()}; }

  /// The coder's encode adds to these residuals, and takes from them what it sends.
  [[nodiscard]] std::unique_ptr<native::MessageCoder> make_coder(native::Layout layout) const;
  [[nodiscard]] shaping::Stage make_stage(std::span<const std::size_t> tensors) const;
  // These operations move whole residuals into a float32 sum, or count a sum as dropped.
  [[nodiscard]] Flatten flatten_with_residuals(float weight, float* flat,
                                               native::Word limit_bits = infinity_bits) const;
  [[nodiscard]] Unflatten unflatten_or_drop(const float* flat) const;
  [[nodiscard]] Weigh weigh_with_residuals(float weight) const;
  [[nodiscard]] Withhold withhold_or_drop() const;
  [[nodiscard]] FinishShard finish_shard(float weight, const float* sums) const;
  /// `tensors` holds the bucket's indices as int32.
  void end_bucket(ConstView tensors, Stream stream) const;

 private:
  struct Parsed {
    std::vector<native::SegmentHistory> histories;
    std::vector<ResultUse> uses;
  };

  void make_residuals();
  void blend(ChooseBlends::Moment moment, Stream stream);
  /// Does the pass that `uses_` ask for. `values` may be null.
  void blend_array(float* values, const Buffer& before, Stream stream) const;
  void settle_as(const std::vector<ResultUse>& uses, Stream stream);
  [[nodiscard]] Parsed parse_histories(const Snapshot& loaded) const;

  Device device_;
  std::span<const TensorSpec> tensors_;
  CodecOptions options_;
  const float* loss_scale_;
  const RankPlan* plan_ = nullptr;
  std::vector<std::int64_t> side_starts_;  ///< Among the storage's scratch elements, and last their number.
  native::EncoderStorage storage_;
  std::optional<shaping::State> shaping_;
  std::shared_ptr<const shaping::Runner> runner_;
  mutable ScratchPool scratch_;
  Buffer statuses_;  ///< Two records: the step's, and a dummy that give_back may write.
  Buffer history_starts_;
  Buffer zeros_;  ///< It stands for the residuals while there are none.

  bool has_rollback_;
  bool has_step_ = false;
  bool abandoned_ = false;          ///< The last step that began did not end, and is not counted.
  std::int64_t foreign_steps_ = 0;  ///< By how much the group's count of steps exceeds this rank's own.
  bool ever_applied_ = false;       ///< It is never cleared, since a CUDA graph may replay the call.
  bool just_applied_ = false;
  bool will_rest_ = false;
  bool resting_ =
      false;  ///< The residuals and the shaping equal their saved copies, and no step changes them.
  Buffer uses_;
  Buffer uses_before_;  ///< Those of the step before the last, for a peer that has not finished that one.
  Buffer chunks_;
  Buffer residuals_before_;
  Buffer dropped_before_;
  Buffer histories_before_;
  Buffer saved_totals_;
};

}  // namespace gradwire
