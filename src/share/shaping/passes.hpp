#pragma once

#include <memory>
#include <variant>

#include "share/shaping/learn.hpp"
#include "share/shaping/lift.hpp"
#include "share/shaping/project.hpp"
#include "share/shaping/side.hpp"

namespace gradwire::shaping {

/// Tells the device where some of a bucket's gradients lie, and adds a hash of their steps to the bucket's
/// status, so that ranks notice if their scales and directions have come apart. It is one job.
struct Begin {
  /// The addresses travel as kernel arguments, which hold 4 KB.
  static constexpr int max_tensors = 480;

  struct Scratch {};

  Step step;
  int first = 0;
  int count = 0;
  void* addresses[max_tensors]{};

  template <class Team>
  GRADWIRE_TEAM void operator()(const Team& team, Scratch& /*scratch*/, Job /*job*/) const {
    const float steps = team.sum(count, [&](std::int64_t index) {
      Matrix& matrix = step.matrices[first + index];
      matrix.data = addresses[index];
      const AxisProgress* progress = matrix.axes[row_axis].progress;
      return progress != nullptr
                 ? static_cast<float>(scrambled(progress->steps, static_cast<native::Word>(first + index)) >>
                                      20)
                 : 0.0F;
    });
    team.each(1, [&](int /*index*/) { step.status->shaping_steps += static_cast<native::Word>(steps); });
  }
};

using Pass = std::variant<Begin, Project<false>, JoinSide, PlanSide, WriteSide, Subtract, Restore,
                          Project<true>, JoinLessons, Learn, Turn>;

/// Does passes on one device.
class Runner {
 public:
  Runner() = default;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  /// In stream order. The jobs lie on the device, and do not depend on each other.
  virtual void run(const Pass& pass, std::span<const Job> jobs, Stream stream) const = 0;
};

[[nodiscard]] std::shared_ptr<const Runner> make_cuda_runner(Device device);

}  // namespace gradwire::shaping
