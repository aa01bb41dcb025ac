#include "cli/train/optimizer.hpp"

#include <algorithm>
#include <cmath>

#include "cli/train/kernels.hpp"

namespace gradwire::cli::train {
namespace {

constexpr double sgd_rate = 0.1;
constexpr double sgd_decay = 0.002;
// At half this rate both exchanges do worse, and the compressed one more so.
constexpr double adamw_rate = 0.004;
constexpr double adamw_decay = 0.1;

/// The share of the peak learning rate. Steps count from 1.
double schedule(std::int64_t step, std::int64_t total) {
  const std::int64_t rising = std::max<std::int64_t>(1, total / 10);
  return std::min(static_cast<double>(step) / static_cast<double>(rising),
                  static_cast<double>(total + 1 - step) / static_cast<double>(total + 1 - rising));
}

}  // namespace

Optimizer::Optimizer(Kind kind, View parameters, std::int64_t total_steps)
    : kind_(kind),
      parameters_(parameters),
      first_moment_(Buffer::zeros(parameters.device, DType::float32, parameters.size)),
      second_moment_(
          Buffer::zeros(parameters.device, DType::float32, kind == Kind::adamw ? parameters.size : 0)),
      total_steps_(total_steps) {}

void Optimizer::make_updates(View gradients, Stream stream) {
  ++steps_;
  if (kind_ == Kind::sgd) {
    run_kernel(SgdStep{.rate = static_cast<float>(rate()),
                       .gradients = gradients.as<float>(),
                       .velocity = first_moment_.view().as<float>()},
               parameters_.size, parameters_.device, stream);
  } else {
    run_kernel(
        AdamwStep{.rate = static_cast<float>(rate() / (1 - std::pow(AdamwStep::beta1, steps_))),
                  .second_correction = static_cast<float>(1 / (1 - std::pow(AdamwStep::beta2, steps_))),
                  .gradients = gradients.as<float>(),
                  .first_moment = first_moment_.view().as<float>(),
                  .second_moment = second_moment_.view().as<float>()},
        parameters_.size, parameters_.device, stream);
  }
}

void Optimizer::apply(ConstView updates, Stream stream) {
  const double decay = kind_ == Kind::sgd ? sgd_decay : adamw_decay;
  run_kernel(ApplyUpdate{.kept = static_cast<float>(1 - (rate() * decay)),
                         .updates = updates.as<float>(),
                         .parameters = parameters_.as<float>()},
             parameters_.size, parameters_.device, stream);
}

double Optimizer::rate() const {
  return schedule(steps_, total_steps_) * (kind_ == Kind::sgd ? sgd_rate : adamw_rate);
}

}  // namespace gradwire::cli::train
