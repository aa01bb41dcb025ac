#include "cli/train/mlp.hpp"

#include <cmath>
#include <string>

namespace gradwire::cli::train {
namespace {

using linalg::Binary;
using linalg::Matrix;
using linalg::matrix_of;

Matrix weight_of(const std::vector<View>& tensors, std::size_t layer) {
  return matrix_of(tensors[2 * layer], Mlp::widths[layer], Mlp::widths[layer + 1]);
}

Matrix bias_of(const std::vector<View>& tensors, std::size_t layer) {
  return matrix_of(tensors[(2 * layer) + 1], 1, Mlp::widths[layer + 1]);
}

Matrix scratch_matrix(Workspace::Scope& scope, std::int64_t rows, std::int64_t columns) {
  return matrix_of(scope.allocate(DType::float32, rows * columns).view(), rows, columns);
}

std::vector<View> split_into_tensors(View all) {
  std::vector<View> views;
  std::int64_t offset = 0;
  for (const TensorSpec& tensor : Mlp::tensors()) {
    views.push_back(all.slice(offset, tensor.elements));
    offset += tensor.elements;
  }
  return views;
}

Buffer initial_parameters(Device device, Random& random) {
  std::vector<float> values;
  for (std::size_t layer = 0; layer < Mlp::layers; ++layer) {
    const std::int64_t inputs = Mlp::widths[layer];
    const std::int64_t outputs = Mlp::widths[layer + 1];
    const float bound = std::sqrt(6 / static_cast<float>(inputs));
    for (std::int64_t i = 0; i < inputs * outputs; ++i) values.push_back(bound * random.symmetric());
    values.insert(values.end(), outputs, 0);
  }
  return Buffer::copy_of(view_of(values), device);
}

}  // namespace

Mlp::Mlp(Device device, Random& random)
    : parameters_(initial_parameters(device, random)),
      gradients_(device, DType::float32, parameters_.size()),
      parameter_tensors_(split_into_tensors(parameters_.view())),
      gradient_tensors_(split_into_tensors(gradients_.view())) {}

std::vector<TensorSpec> Mlp::tensors() {
  std::vector<TensorSpec> specs;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    const std::string name = "layer" + std::to_string(layer);
    specs.push_back({name + ".weight",
                     widths[layer] * widths[layer + 1],
                     DType::float32,
                     {widths[layer], widths[layer + 1]}});
    specs.push_back({name + ".bias", widths[layer + 1]});
  }
  return specs;
}

std::vector<ScratchSpec> Mlp::scratch_plan(std::int64_t rows) {
  std::vector<ScratchSpec> plan;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    plan.push_back({DType::float32, rows * widths[layer + 1]});
    if (layer > 0) plan.push_back({DType::float32, rows * widths[layer]});
  }
  return plan;
}

Mlp::Activations Mlp::forward(linalg::Context& context, Workspace::Scope& scope, Matrix inputs) const {
  Activations activations{inputs};
  for (std::size_t layer = 0; layer < layers; ++layer) {
    const Matrix outputs = scratch_matrix(scope, inputs.rows, widths[layer + 1]);
    linalg::gemm(context, 1, activations[layer], weight_of(parameter_tensors_, layer), 0, outputs);
    linalg::apply(context, Binary::add, outputs, bias_of(parameter_tensors_, layer), outputs);
    if (layer + 1 < layers) linalg::apply(context, Binary::max, outputs, 0.0, outputs);
    activations[layer + 1] = outputs;
  }
  return activations;
}

void Mlp::backward(linalg::Context& context, Workspace::Scope& scope, const Activations& activations,
                   const std::function<void(std::size_t)>& ready) {
  Matrix by_outputs = activations.back();
  for (std::size_t layer = layers; layer-- > 0;) {
    const Matrix inputs = activations[layer];
    linalg::gemm(context, 1, inputs.transposed(), by_outputs, 0, weight_of(gradient_tensors_, layer));
    linalg::sum_columns(context, by_outputs, bias_of(gradient_tensors_, layer));
    ready(layer);
    if (layer == 0) break;
    const Matrix by_inputs = scratch_matrix(scope, inputs.rows, inputs.columns);
    linalg::gemm(context, 1, by_outputs, weight_of(parameter_tensors_, layer).transposed(), 0, by_inputs);
    linalg::apply(context, Binary::where_positive, by_inputs, inputs, by_inputs);
    by_outputs = by_inputs;
  }
}

}  // namespace gradwire::cli::train
