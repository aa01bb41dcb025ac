#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "cli/train/dataset.hpp"
#include "cli/train/random.hpp"
#include "gradwire/codec.hpp"
#include "gradwire/linalg.hpp"
#include "gradwire/workspace.hpp"

namespace gradwire::cli::train {

/// A perceptron with ReLU between its layers. Its tensors lie end to end, and so do their gradients.
class Mlp {
 public:
  static constexpr std::array<std::int64_t, 4> widths{image_pixels, 512, 256, classes};
  static constexpr std::size_t layers = widths.size() - 1;

  /// A row for each example: the inputs, then each layer's outputs. The last are the logits.
  using Activations = std::array<linalg::Matrix, widths.size()>;

  /// Draws He's uniform weights; biases start at zero.
  Mlp(Device device, Random& random);

  /// Each layer's weight (inputs x outputs, row-major) and bias.
  [[nodiscard]] static std::vector<TensorSpec> tensors();

  /// A layer's indices in tensors().
  [[nodiscard]] static std::array<std::size_t, 2> tensors_of(std::size_t layer) {
    return {2 * layer, (2 * layer) + 1};
  }

  /// What forward and backward together take from a scope, for up to `rows` examples.
  [[nodiscard]] static std::vector<ScratchSpec> scratch_plan(std::int64_t rows);

  [[nodiscard]] View parameters() const { return parameters_.view(); }
  [[nodiscard]] View gradients() const { return gradients_.view(); }
  [[nodiscard]] std::span<const View> gradient_tensors() const { return gradient_tensors_; }
  [[nodiscard]] std::span<const View> gradients_of(std::size_t layer) const {
    return gradient_tensors().subspan(2 * layer, 2);
  }

  [[nodiscard]] Activations forward(linalg::Context& context, Workspace::Scope& scope,
                                    linalg::Matrix inputs) const;

  /// Sets the gradients, last layer first, and calls `ready` with each layer whose gradients it has finished.
  /// The logits must have been replaced by the loss's gradient with respect to them.
  void backward(linalg::Context& context, Workspace::Scope& scope, const Activations& activations,
                const std::function<void(std::size_t)>& ready);

 private:
  Buffer parameters_;
  Buffer gradients_;
  std::vector<View> parameter_tensors_;
  std::vector<View> gradient_tensors_;
};

}  // namespace gradwire::cli::train
