#include "cli/train/trainer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>

#include "gradwire/error.hpp"

namespace gradwire::cli::train {
namespace {

// The host waits once in so many steps. Left to run ahead it would fill CUDA's launch queue, and block there
// with no deadline if a peer stopped.
constexpr std::int64_t steps_in_flight = 16;

constexpr std::int64_t tally_columns = SoftmaxLoss::tally_columns;

struct Range {
  std::int64_t first;
  std::int64_t count;
};

/// This rank's part of `total` items. Parts differ by at most one.
Range share_of(std::int64_t total, const Transport& transport) {
  const std::int64_t first = total * transport.rank() / transport.ranks();
  return {first, (total * (transport.rank() + 1) / transport.ranks()) - first};
}

std::int64_t checked_steps_per_epoch(const Transport& transport, const Examples& training) {
  if (transport.ranks() > global_batch) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("a batch of {} cannot be split over {} ranks", global_batch, transport.ranks()));
  }
  if (training.size() < global_batch) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{} training images do not fill a batch of {}", training.size(), global_batch));
  }
  return training.size() / global_batch;
}

std::size_t workspace_bytes() {
  std::vector<ScratchSpec> plan = Mlp::scratch_plan(global_batch);
  plan.push_back({DType::float32, global_batch * image_pixels});
  return Workspace::required_bytes(plan);
}

/// Every rank's float32 values, in rank order. No work that writes `mine` may be pending.
std::vector<float> gather_to_host(Transport& transport, ConstView mine, Stream stream) {
  std::vector<float> all(mine.size * transport.ranks());
  copy(mine, view_of(all).slice(mine.size * transport.rank(), mine.size), stream);
  transport.synchronize(stream);
  transport.all_gather_host(view_of(all));
  return all;
}

}  // namespace

Trainer::DeviceExamples::DeviceExamples(const Examples& examples, Device device)
    : host_order(examples.size()),
      pixels(Buffer::copy_of(view_of(examples.pixels), device)),
      labels(Buffer::copy_of(view_of(examples.labels), device)) {
  std::iota(host_order.begin(), host_order.end(), 0);
  order = Buffer::copy_of(view_of(host_order), device);
}

Batch Trainer::DeviceExamples::batch(std::int64_t first, std::int64_t rows) const {
  return {pixels.view().as<std::uint8_t>(), labels.view().as<std::uint8_t>(),
          order.view().slice(first, rows).as<std::int32_t>(), rows};
}

Trainer::Trainer(const std::shared_ptr<Transport>& transport, const Dataset& data, const Settings& settings)
    : settings_(settings),
      transport_(transport),
      device_(transport->device()),
      steps_per_epoch_(checked_steps_per_epoch(*transport, data.training)),
      shares_updates_(settings.sharing.nd4j.has_value()),
      stream_(device_),
      context_(device_, stream_.get()),
      workspace_(device_, WorkspaceOptions::fixed(workspace_bytes()), stream_.get()),
      training_(data.training, device_),
      test_(data.test, device_),
      tally_(Buffer::zeros(device_, DType::float32, global_batch * tally_columns)),
      random_(static_cast<std::uint64_t>(settings.seed)),
      model_(device_, random_),
      optimizer_(settings.optimizer, shares_updates_, model_.parameters(), total_steps()),
      sharer_(transport, Mlp::tensors(), settings.sharing) {
  if (shares_updates_) return;
  for (std::size_t layer = 0; layer < Mlp::layers; ++layer)
    buckets_.push_back(sharer_.bucket(Mlp::tensors_of(layer)));
}

void Trainer::step() {
  if (unscored_steps_++ == 0) first_unscored_ = std::chrono::steady_clock::now();
  if (between_epochs()) shuffle();
  const Range mine = share_of(global_batch, *transport_);
  const std::int64_t first = ((steps() % steps_per_epoch_) * global_batch) + mine.first;

  Workspace::Scope scope(workspace_);
  const Mlp::Activations activations = forward_and_loss(scope, training_.batch(first, mine.count));
  if (shares_updates_) {
    model_.backward(context_, scope, activations, [](std::size_t) {});
    optimizer_.make_updates(model_.gradients(), stream_.get());
    sharer_.average(model_.gradient_tensors(), stream_.get());
  } else {
    backward_while_sharing(scope, activations);
    optimizer_.make_updates(model_.gradients(), stream_.get());
  }
  optimizer_.apply(model_.gradients(), stream_.get());
  if (unscored_steps_ % steps_in_flight == 0) synchronize();
}

Score Trainer::take_score() {
  const Score score = collect_score(std::exchange(unscored_steps_, 0) * global_batch);
  seconds_ += Seconds(std::chrono::steady_clock::now() - first_unscored_).count();
  return score;
}

Score Trainer::test() {
  const Range mine = share_of(test_.labels.size(), *transport_);
  for (std::int64_t done = 0; done < mine.count; done += global_batch) {
    Workspace::Scope scope(workspace_);
    forward_and_loss(scope, test_.batch(mine.first + done, std::min(global_batch, mine.count - done)));
  }
  return collect_score(test_.labels.size());
}

bool Trainer::replicas_equal() {
  // A piece at a time, since every rank receives every rank's copy.
  constexpr std::int64_t piece = 1 << 16;
  sharer_.synchronize(stream_.get());
  bool equal = true;
  for (std::int64_t first = 0; first < parameters(); first += piece) {
    const View mine = model_.parameters().slice(first, std::min(piece, parameters() - first));
    const std::vector<float> all = gather_to_host(*transport_, mine, stream_.get());
    for (int rank = 1; rank < transport_->ranks(); ++rank) {
      equal = equal && std::memcmp(all.data(), all.data() + (rank * mine.size), mine.bytes()) == 0;
    }
  }
  return equal;
}

void Trainer::shuffle() {
  std::vector<std::int32_t>& order = training_.host_order;
  for (std::size_t left = order.size(); left > 1; --left) {
    std::swap(order[left - 1], order[random_.next() % left]);
  }
  copy(view_of(order), training_.order.view(), stream_.get());
}

void Trainer::backward_while_sharing(Workspace::Scope& scope, const Mlp::Activations& activations) {
  try {
    model_.backward(context_, scope, activations, [this](std::size_t layer) {
      sharer_.start(buckets_[layer], model_.gradients_of(layer), stream_.get());
    });
  } catch (...) {
    // Reporting the error takes MPI, which the Sharer's thread must have left by then.
    try {
      sharer_.wait(stream_.get());
    } catch (const Error&) {  // The first error is the cause.
    }
    throw;
  }
  sharer_.wait(stream_.get());
}

Mlp::Activations Trainer::forward_and_loss(Workspace::Scope& scope, const Batch& batch) {
  const View inputs = scope.allocate(DType::float32, batch.rows * image_pixels).view();
  run_kernel(GatherInputs{batch, inputs.as<float>()}, inputs.size, device_, stream_.get());
  const Mlp::Activations activations =
      model_.forward(context_, scope, linalg::matrix_of(inputs, batch.rows, image_pixels));

  // Every example then weighs the same in the mean over ranks, even where their shares are unequal.
  const float scale = static_cast<float>(transport_->ranks()) / global_batch;
  run_kernel(SoftmaxLoss{batch, scale, activations.back().storage.as<float>(), tally_.view().as<float>()},
             batch.rows, device_, stream_.get());
  return activations;
}

Score Trainer::collect_score(std::int64_t examples) {
  Workspace::Scope scope(workspace_);
  const View sums = scope.allocate(DType::float32, tally_columns).view();
  linalg::sum_columns(context_, linalg::matrix_of(tally_.view(), global_batch, tally_columns),
                      linalg::matrix_of(sums, 1, tally_columns));
  zero(tally_.view(), stream_.get());
  sharer_.synchronize(stream_.get());

  const std::vector<float> all = gather_to_host(*transport_, sums, stream_.get());
  std::array<double, tally_columns> totals{};
  for (std::size_t i = 0; i < all.size(); ++i) totals[i % tally_columns] += all[i];
  const auto count = static_cast<double>(examples);
  return {.loss = totals[0] / count, .accuracy = totals[1] / count};
}

}  // namespace gradwire::cli::train
