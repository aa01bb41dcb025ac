#pragma once

#include "memory/scratch_pool.hpp"
#include "share/shaping/state.hpp"

namespace gradwire::shaping {

class Runner;

/// On the CPU, 0 `threads` are OpenMP's default. On a GPU it loads the kernels, which may wait for the
/// device.
[[nodiscard]] std::shared_ptr<const Runner> make_runner(Device device, int threads);

/// A tensor of a bucket, and where its coders keep their residuals.
struct Member {
  Geometry geometry;
  Matrix matrix;                   ///< As State gives it, and with its residual.
  float* side_residual = nullptr;  ///< It has scratch_elements, which are zero when a step begins.
};

/// The residual of a tensor's side holds its rounding errors, and later in the step the pulls.
[[nodiscard]] std::int64_t scratch_elements(const Geometry& geometry);

/// The floats that a Stage takes from its pool for a tensor.
[[nodiscard]] std::int64_t pooled_elements(const Geometry& geometry);

/// Turns one bucket's gradients into remainders and sides before an exchange, and back after it. It launches
/// 11 kernels for up to Begin::max_tensors tensors.
class Stage {
 public:
  Stage(ScratchPool& pool, std::shared_ptr<const Runner> runner, std::span<const Member> members,
        StepStatus* status);

  /// In stream order. Gives the remainders, which replace the gradients, and then the sides.
  [[nodiscard]] std::span<const View> split(std::span<const View> gradients, Stream stream);
  /// In stream order, once those views hold their means. Replaces the remainders by the results.
  void join(Stream stream) const;
  /// The first part of join. It completes the residuals, whatever the views hold.
  void restore(Stream stream) const;

 private:
  template <class Kind>
  void run(const Kind& pass, const Buffer& jobs, Stream stream) const;

  std::shared_ptr<const Runner> runner_;
  std::vector<View> views_;
  std::shared_ptr<const Buffer> floats_;
  Buffer matrices_;
  Step step_{};
  Buffer one_job_;
  Buffer line_jobs_;
  Buffer chunk_jobs_;
  Buffer side_jobs_;
  Buffer tile_jobs_;
  Buffer axis_jobs_;
};

}  // namespace gradwire::shaping
