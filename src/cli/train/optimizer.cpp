#include "cli/train/optimizer.hpp"

#include <algorithm>
#include <cmath>

#include "cli/train/kernels.hpp"

namespace gradwire::cli::train {
namespace {

/// A shared update waits in a residual, which delays it as momentum does. With both, training oscillates and
/// loses about 0.01 of accuracy. At half AdamW's rate dense and compressed gradients both do worse.
Optimizer::Recipe recipe_for(Optimizer::Kind kind, bool shares_updates) {
  if (kind == Optimizer::Kind::adamw)
    return {.rate = 0.004, .momentum = shares_updates ? 0 : 0.9F, .decay = 0.1};
  if (shares_updates) return {.rate = 0.3, .momentum = 0.5F, .decay = 0.0007};
  return {.rate = 0.1, .momentum = 0.9F, .decay = 0.002};
}

/// The share of the peak learning rate. Steps count from 1.
double schedule(std::int64_t step, std::int64_t total) {
  const std::int64_t rising = std::max<std::int64_t>(1, total / 10);
  return std::min(static_cast<double>(step) / static_cast<double>(rising),
                  static_cast<double>(total + 1 - step) / static_cast<double>(total + 1 - rising));
}

}  // namespace

Optimizer::Optimizer(Kind kind, bool shares_updates, View parameters, std::int64_t total_steps)
    : kind_(kind),
      recipe_(recipe_for(kind, shares_updates)),
      parameters_(parameters),
      moments_(
          Buffer::zeros(parameters.device, DType::float32, (kind == Kind::adamw ? 2 : 1) * parameters.size)),
      total_steps_(total_steps) {}

void Optimizer::make_updates(View gradients, Stream stream) {
  ++steps_;
  if (kind_ == Kind::sgd) {
    run_kernel(SgdStep{.rate = static_cast<float>(rate()),
                       .momentum = recipe_.momentum,
                       .gradients = gradients.as<float>(),
                       .velocity = moments().as<float>()},
               parameters_.size, parameters_.device, stream);
  } else {
    run_kernel(
        AdamwStep{.rate = static_cast<float>(rate() / (1 - std::pow(recipe_.momentum, steps_))),
                  .beta1 = recipe_.momentum,
                  .second_correction = static_cast<float>(1 / (1 - std::pow(AdamwStep::beta2, steps_))),
                  .gradients = gradients.as<float>(),
                  .first_moment = moments().as<float>(),
                  .second_moment = moments().as<float>() + parameters_.size},
        parameters_.size, parameters_.device, stream);
  }
}

void Optimizer::apply(ConstView updates, Stream stream) {
  run_kernel(ApplyUpdate{.kept = static_cast<float>(1 - (rate() * recipe_.decay)),
                         .updates = updates.as<float>(),
                         .parameters = parameters_.as<float>()},
             parameters_.size, parameters_.device, stream);
}

double Optimizer::rate() const { return schedule(steps_, total_steps_) * recipe_.rate; }

}  // namespace gradwire::cli::train
