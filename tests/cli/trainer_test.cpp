#include "cli/train/trainer.hpp"

#include <future>

#include "memory/file.hpp"
#include "support/devices.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

namespace train = cli::train;
using Trainers = DeviceTest;
using testing::_;
using testing::Each;
using testing::ElementsAre;
using testing::FieldsAre;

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
    const auto train_epoch = [&] {
      for (std::int64_t step = 0; step < batches; ++step) trainer.step();
      static_cast<void>(trainer.take_score());
    };
    train_epoch();
    const std::int64_t before = buffer_allocations() + heap_allocations();
    train_epoch();
    return buffer_allocations() + heap_allocations() - before;
  };
  const std::int64_t with_one_step = allocations_of_a_warm_epoch(1);
  EXPECT_LE(allocations_of_a_warm_epoch(4), with_one_step);
}

GRADWIRE_ON_ALL_DEVICES(Trainers);

/// Checkpoints like this one exist, so it must stay readable. Python's struct module packed it.
std::vector<std::byte> stored_state() {
  const InputFile file(GRADWIRE_SAMPLE_STATE);
  std::vector<std::byte> bytes(file.bytes());
  file.read(0, bytes);
  return bytes;
}

TEST(TrainingState, Version1IsReadAndWritten) {
  const train::State state = train::parse_state(stored_state());
  EXPECT_THAT(state.settings, ElementsAre(FieldsAre("--optimizer", "sgd"), FieldsAre("--seed", "7")));
  EXPECT_THAT(state, FieldsAre(_, 10, 123, 0xFEDCBA9876543210U, ElementsAre(2, 0, 1),
                               ElementsAre(0.5F, -1.25F), ElementsAre(3.0F, 4.0F), 1.5, _));
  const SharerStats& totals = state.totals;
  EXPECT_THAT((std::array{totals.steps, totals.bytes_sent, totals.in_node_bytes, totals.dense_bytes,
                          totals.codec.deferred_tiles, totals.codec.guard_clips, totals.nd4j_bitmap_steps}),
              ElementsAre(123, 11, 12, 13, 14, 15, 16));
  EXPECT_THAT((std::array{totals.encode_seconds, totals.exchange_seconds, totals.decode_seconds,
                          totals.codec.density, totals.codec.dropped_norm}),
              ElementsAre(0.1, 0.2, 0.3, 0.4, 0.5));
  EXPECT_EQ(train::serialize(state), stored_state());
}

TEST(TrainingState, DamageIsRefused) {
  const auto expect_refusal = [](const std::vector<std::byte>& bytes, const std::string& cause) {
    EXPECT_THAT([&] { return train::parse_state(bytes); }, fails_with(ErrorCode::bad_message, cause));
  };
  const auto with_byte = [](std::size_t index, int value) {
    std::vector<std::byte> bytes = stored_state();
    bytes.resize(std::max(bytes.size(), index + 1));
    bytes[index] = static_cast<std::byte>(value);
    return bytes;
  };
  for (std::vector<std::byte> bytes = stored_state(); !bytes.empty();) {
    bytes.pop_back();
    expect_refusal(bytes, bytes.size() < 4 ? "did not write it" : "ends too early");
  }
  expect_refusal(with_byte(4, 2), "has version 2");
  expect_refusal(with_byte(15, 0x7F), "ends too early");
  expect_refusal(with_byte(stored_state().size(), 0), "damaged");
  expect_refusal(train::serialize({.order = {0, 2}}), "damaged");
  expect_refusal(train::serialize({.order = {1, 1}}), "damaged");
}

}  // namespace
}  // namespace gradwire::test
