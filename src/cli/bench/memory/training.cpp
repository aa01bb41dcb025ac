#include "cli/bench/memory/measures.hpp"
#include "cli/train/mlp.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli::bench {

TrainingRow count_training_allocations(Device device) {
  constexpr std::int64_t examples = 64;
  const OwnedStream stream(device);
  linalg::Context context(device, stream.get());
  Workspace workspace(device, {}, stream.get());
  train::Random random(1);
  train::Mlp model(device, random);
  Sharer sharer(in_process_transports(1, {device})[0], train::Mlp::tensors());
  const std::vector<float> grey(examples * train::image_pixels, 0.5F);
  const Buffer images = Buffer::copy_of(view_of(grey), device);

  // The loss is half the logits' squares, so they are their own gradient.
  const auto allocations_in = [&](std::int64_t steps) {
    const std::int64_t before = buffer_allocations();
    for (std::int64_t step = 0; step < steps; ++step) {
      Workspace::Scope scope(workspace);
      const auto activations =
          model.forward(context, scope, linalg::matrix_of(images.view(), examples, train::image_pixels));
      model.backward(context, scope, activations, [](std::size_t) {});
      sharer.average(model.gradient_tensors(), stream.get());
    }
    sharer.synchronize(stream.get());
    return buffer_allocations() - before;
  };
  TrainingRow row{.while_learning = allocations_in(1), .later_steps = 20};
  row.in_later_steps = allocations_in(row.later_steps);
  row.capacity = static_cast<std::int64_t>(workspace.stats().capacity);
  return row;
}

}  // namespace gradwire::cli::bench
