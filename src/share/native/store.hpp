#pragma once

#include "encode/encoder_state.hpp"
#include "encode/message_coder.hpp"
#include "memory/records.hpp"
#include "share/residual_store.hpp"

namespace gradwire {

/// The native codec's residuals and segment states, and with rollback a copy of both from before the last
/// step. Exchangers change them only through the coders and the calls that it gives them. All that it decides
/// about a step is decided on the device.
class NativeStore final : public ResidualStore {
 public:
  NativeStore(Device device, std::span<const TensorSpec> tensors, const SharerOptions& options);

  void follow(const RankPlan& plan) override;
  std::unique_ptr<Exchanger> make_exchanger(std::span<const std::size_t> tensors, double bits,
                                            PhaseTimer& timer) override;
  void begin_step(Stream stream) override;
  void end_step(Stream stream) override;
  void abandon_step(Stream stream) override;
  void applied(Factors factors, Stream stream) override;
  void roll_back(Stream stream) override;
  void give_back(std::size_t tensor, ConstView result, Stream stream) override;
  void settle(Stream stream) override;
  void check() override;
  ConstView residual(std::size_t tensor) override;
  ConstView dropped(std::size_t tensor) override { return state_.dropped(tensor); }
  void report(SharerStats& stats, Stream stream) override;
  std::int64_t steps(Stream stream) override { return state_.steps(stream); }
  std::vector<float> usual_factors(Stream stream) override;
  Snapshot snapshot(Stream stream) override;
  void resume(const Snapshot& loaded, Stream stream) override;
  void check_histories(const Snapshot& loaded) const override;
  void add_residuals(Snapshot& snapshot) override;

  // The rest is for exchangers.
  [[nodiscard]] const TensorSpec& tensor(std::size_t index) const { return tensors_[index]; }
  [[nodiscard]] std::int64_t residual_start(std::size_t tensor) const {
    return state_.residual_start(tensor);
  }
  [[nodiscard]] StepStatus* status() const { return records_in<StepStatus>(statuses_); }
  [[nodiscard]] native::Faults* faults() const { return state_.memory().faults; }
  [[nodiscard]] Stamp stamp(std::uint64_t hash) const { return {hash, state_.memory().totals}; }

  /// The coder's encode adds to these residuals, and takes from them what it sends.
  [[nodiscard]] std::unique_ptr<native::MessageCoder> make_coder(native::Layout layout) const;
  // These operations move whole residuals into a float32 sum, or count a sum as dropped.
  [[nodiscard]] Pack pack_with_residuals(float factor, float* packed) const;
  [[nodiscard]] Unpack unpack_or_drop(const float* packed) const;
  [[nodiscard]] FinishShard finish_shard(float factor, const float* sums) const;
  /// `tensors` holds the bucket's indices as int32.
  void end_bucket(ConstView tensors, Stream stream) const;

 private:
  struct Histories {
    std::vector<native::SegmentState> states;
    std::vector<ResultUse> uses;
  };

  void make_residuals();
  void blend(PlanBlends::Moment moment, Stream stream);
  [[nodiscard]] Histories parse_histories(const Snapshot& loaded) const;

  Device device_;
  std::span<const TensorSpec> tensors_;
  CodecOptions options_;
  const float* loss_scale_;
  const RankPlan* plan_ = nullptr;
  native::EncoderState state_;
  Buffer statuses_;  ///< Two records: the step's, and a dummy that give_back may write.
  Buffer state_starts_;
  Buffer zeros_;  ///< It stands for the residuals while there are none.

  bool has_rollback_;
  bool has_step_ = false;
  bool ever_applied_ = false;  ///< It is never cleared, since a CUDA graph may replay the call.
  Buffer uses_;
  Buffer chunks_;
  Buffer residuals_before_;
  Buffer dropped_before_;
  Buffer states_before_;
  Buffer dropped_squares_before_;
};

}  // namespace gradwire
