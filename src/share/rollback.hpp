#pragma once

#include "encode/ledger.hpp"
#include "share/passes.hpp"

namespace gradwire {

/// A copy of what a ledger held before the last step. With it the step can be undone, wholly or in part. All
/// calls are in stream order, and what they decide is decided on the device.
class Rollback {
 public:
  /// `state_starts` has each tensor's first segment state, and last their number. The ledger and the verdict
  /// must outlive the object.
  Rollback(Device device, native::Ledger& ledger, std::span<const TensorSpec> tensors,
           const std::vector<int>& state_starts, const Verdict* verdict, bool knows_loss_scale);

  /// Follows a ledger that has made its residuals since.
  void make_room();

  /// Blends in the pending factors, in the same pass that saves the copy.
  void open_step(Stream stream);
  /// Undoes the step if it was not finite.
  void close_step(Stream stream);

  /// Notes factors as Sharer::applied takes them.
  void report(std::variant<float, ConstView> factors, Stream stream);
  /// Blends in the pending factors now, for a caller that is about to read.
  void settle(Stream stream);

  [[nodiscard]] bool has_step() const { return has_step_; }
  [[nodiscard]] const ResultUse* use_of(std::size_t tensor) const;

  // These two wait for the stream.
  [[nodiscard]] std::vector<float> usual_factors(Stream stream) const;
  /// Forgets the last step, and takes over a checkpoint's usual factors.
  void resume(std::span<const float> usual_factors, Stream stream);

 private:
  void blend(PlanBlends::Moment moment, Stream stream);

  Device device_;
  native::Ledger& ledger_;
  const Verdict* verdict_;
  bool knows_loss_scale_;
  int tensors_;
  Buffer uses_;
  Buffer chunks_;
  Buffer state_starts_;
  Buffer residuals_before_;
  Buffer dropped_before_;
  Buffer states_before_;
  Buffer dropped_squares_before_;
  bool has_step_ = false;
  bool ever_reported_ = false;  ///< It is never cleared, since a CUDA graph may replay the report.
};

}  // namespace gradwire
