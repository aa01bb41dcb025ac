#include "cli/train/trainer.hpp"

#include <future>

#include "support/devices.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

namespace train = cli::train;
using Trainers = DeviceTest;
using testing::Each;

train::Dataset noise(std::int64_t batches) {
  train::Random random(3);
  train::Examples examples;
  examples.pixels.resize(batches * train::global_batch * train::image_pixels);
  examples.labels.resize(batches * train::global_batch);
  for (std::uint8_t& pixel : examples.pixels) pixel = static_cast<std::uint8_t>(random.next());
  for (std::uint8_t& label : examples.labels)
    label = static_cast<std::uint8_t>(random.next() % train::classes);
  return {examples, examples};
}

std::vector<bool> replicas_equal_on_each_rank(Device device, const std::vector<std::int64_t>& seeds) {
  const train::Dataset data = noise(1);
  std::vector<std::future<bool>> ranks;
  for (const auto& transport : in_process_transports(static_cast<int>(seeds.size()), {device, Seconds(60)})) {
    ranks.push_back(std::async(std::launch::async, [&, transport] {
      return train::Trainer(transport, data, {.seed = seeds[transport->rank()]}).replicas_equal();
    }));
  }
  std::vector<bool> answers(ranks.size());
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) answers[rank] = ranks[rank].get();
  return answers;
}

TEST_P(Trainers, EveryRankNoticesOneDifferentReplica) {
  EXPECT_THAT(replicas_equal_on_each_rank(device(), {1, 1, 1}), Each(true));
  EXPECT_THAT(replicas_equal_on_each_rank(device(), {1, 1, 2}), Each(false));
}

TEST_P(Trainers, MoreStepsAllocateNoMore) {
  const auto allocations_of_a_warm_epoch = [&](std::int64_t batches) {
    train::Trainer trainer(in_process_transports(1, {device()})[0], noise(batches), {.epochs = 2});
    trainer.train_epoch();
    const std::int64_t before = buffer_allocations() + heap_allocations();
    trainer.train_epoch();
    return buffer_allocations() + heap_allocations() - before;
  };
  const std::int64_t with_one_step = allocations_of_a_warm_epoch(1);
  EXPECT_LE(allocations_of_a_warm_epoch(4), with_one_step);
}

GRADWIRE_ON_ALL_DEVICES(Trainers);

}  // namespace
}  // namespace gradwire::test
