#pragma once

#include <cmath>
#include <cstdint>

#include "cli/train/dataset.hpp"
#include "gradwire/device.hpp"

#ifdef __CUDACC__
#define GRADWIRE_TRAIN_HD __host__ __device__
#else
#define GRADWIRE_TRAIN_HD
#endif

// What training needs beyond linear algebra, written once for both back ends. A kernel is called once for
// each index, in any order.
namespace gradwire::cli::train {

/// The examples order[0], order[1] and so on, in device memory.
struct Batch {
  const std::uint8_t* pixels;
  const std::uint8_t* labels;
  const std::int32_t* order;
  std::int64_t rows;
};

/// It runs for each pixel of a batch.
struct GatherInputs {
  static constexpr float mean = 72.9F;  // Both are from Fashion-MNIST's training pixels.
  static constexpr float deviation = 90.0F;

  Batch batch;
  float* inputs;

  GRADWIRE_TRAIN_HD void operator()(std::int64_t index) const {
    const std::int64_t example = batch.order[index / image_pixels];
    const float pixel = batch.pixels[(example * image_pixels) + (index % image_pixels)];
    inputs[index] = (pixel - mean) * (1 / deviation);
  }
};

/// For each row of a batch, it replaces the logits by `scale` times the gradient of the cross-entropy.
struct SoftmaxLoss {
  static constexpr std::int64_t tally_columns = 2;

  Batch batch;
  float scale;
  float* logits;
  float* tally;  ///< A row gains its loss, and then 1 if its prediction is right.

  GRADWIRE_TRAIN_HD void operator()(std::int64_t row) const {
    float* scores = logits + (row * classes);
    const int label = batch.labels[batch.order[row]];
    int best = 0;
    for (int i = 1; i < classes; ++i) best = scores[i] > scores[best] ? i : best;
    const float top = scores[best];
    const float margin = top - scores[label];
    float total = 0;
    for (int i = 0; i < classes; ++i) {
      scores[i] = expf(scores[i] - top);
      total += scores[i];
    }
    for (int i = 0; i < classes; ++i) scores[i] = scale * ((scores[i] / total) - (i == label ? 1.0F : 0.0F));
    tally[row * tally_columns] += logf(total) + margin;
    tally[(row * tally_columns) + 1] += best == label ? 1.0F : 0.0F;
  }
};

/// The momentum of a dead unit would decay into subnormal numbers, which are very slow on many CPUs.
GRADWIRE_TRAIN_HD inline float flush_tiny(float value) { return fabsf(value) < 1e-30F ? 0.0F : value; }

/// For each parameter, it replaces the gradient by the update.
struct SgdStep {
  float rate;
  float momentum;
  float* gradients;
  float* velocity;

  GRADWIRE_TRAIN_HD void operator()(std::int64_t i) const {
    const float moved = flush_tiny((momentum * velocity[i]) + gradients[i]);
    velocity[i] = moved;
    gradients[i] = rate * moved;
  }
};

/// For each parameter, it replaces the gradient by the update.
struct AdamwStep {
  static constexpr float beta2 = 0.99F;
  static constexpr float epsilon = 1e-8F;

  float rate;  ///< Includes the first moment's bias correction.
  float beta1;
  float second_correction;
  float* gradients;
  float* first_moment;
  float* second_moment;

  GRADWIRE_TRAIN_HD void operator()(std::int64_t i) const {
    const float gradient = gradients[i];
    const float first = flush_tiny((beta1 * first_moment[i]) + ((1 - beta1) * gradient));
    const float second = flush_tiny((beta2 * second_moment[i]) + ((1 - beta2) * gradient * gradient));
    first_moment[i] = first;
    second_moment[i] = second;
    gradients[i] = rate * first / (sqrtf(second * second_correction) + epsilon);
  }
};

/// It runs for each parameter.
struct ApplyUpdate {
  float kept;  ///< What weight decay leaves of a parameter.
  const float* updates;
  float* parameters;

  GRADWIRE_TRAIN_HD void operator()(std::int64_t i) const {
    parameters[i] = (kept * parameters[i]) - updates[i];
  }
};

template <class Kernel>
void run_on_cpu(Kernel kernel, std::int64_t count);

/// Only queues the work. The GPU must be the current device.
template <class Kernel>
void run_on_gpu(Kernel kernel, std::int64_t count, Stream stream);

template <class Kernel>
void run_kernel(const Kernel& kernel, std::int64_t count, Device device, Stream stream) {
  if (count == 0) return;
  if (device.is_cuda()) {
    run_on_gpu(kernel, count, stream);
  } else {
    run_on_cpu(kernel, count);
  }
}

}  // namespace gradwire::cli::train
