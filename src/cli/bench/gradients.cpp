#include "cli/bench/gradients.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "gradwire/error.hpp"

namespace gradwire::cli::bench {
namespace {

ConstView noise() {
  static const std::vector<float> values = [] {
    std::vector<float> drawn(Recipe::noise_starts + Recipe::row_length);
    std::mt19937 engine(1);
    std::normal_distribution<float> normal;
    for (float& value : drawn) value = normal(engine);
    return drawn;
  }();
  return view_of(values);
}

}  // namespace

Gradients::Gradients(Machine& machine, std::string name, ConstView source, Recipe recipe)
    : machine_(&machine),
      name_(std::move(name)),
      source_(Buffer::copy_of(source, machine.device())),
      recipe_(recipe) {
  recipe_.source = source_.view().as<float>();
  const auto* values = source.as<float>();
  for (std::int64_t index = 0; index < source.size; ++index) {
    if (!std::isfinite(values[index])) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("element {} of the input is {}; all must be finite", index, values[index]));
    }
    bound_ = std::max(bound_, std::abs(values[index]));
  }
  bound_ *= std::exp(recipe.row_sigma * bound_);
}

Gradients Gradients::gaussian(Machine& machine) { return {machine, "gaussian", noise(), {}}; }

Gradients Gradients::heavy_tailed(Machine& machine) {
  return {machine, "heavy-tailed", noise(), {.row_sigma = 0.7F}};
}

Gradients Gradients::recorded(Machine& machine, ArrayReader& file, std::int64_t elements) {
  const Buffer values(Device::cpu(), DType::float32, elements);
  file.read(0, values.view(), nullptr);
  return {machine, "input", values.view(), {.recorded = true}};
}

void Gradients::write(std::uint64_t number, View target, float gain) const {
  Recipe recipe = recipe_;
  recipe.seed = number;
  recipe.gain = gain;
  machine_->generate(recipe, target);
}

}  // namespace gradwire::cli::bench
