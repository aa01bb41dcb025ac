// A program written against gradwire 0.1.0, which every later version must build and pass unchanged.
// Usage: client FOLDER, a new folder for its files.

#include <array>
#include <cmath>
#include <filesystem>
#include <gradwire/allocators.hpp>
#include <gradwire/array_file.hpp>
#include <gradwire/constant_cache.hpp>
#include <gradwire/error.hpp>
#include <gradwire/mirrored_buffer.hpp>
#include <gradwire/nd4j.hpp>
#include <gradwire/sharer.hpp>
#include <iostream>
#include <thread>
#include <vector>

#include "require.hpp"

namespace {

using namespace gradwire;  // NOLINT(google-build-using-namespace): as users may.

constexpr int ranks = 3;
constexpr int elements = 30000;
constexpr Device cpu = Device::cpu();

std::vector<float> gradient_of(int rank) {
  std::vector<float> gradient(elements);
  for (int i = 0; i < elements; ++i) gradient[i] = std::sin(static_cast<float>(i * (rank + 1)));
  return gradient;
}

struct Outcome {
  std::vector<float> mean;
  std::vector<float> residual = std::vector<float>(elements);
};

Outcome run_rank(const std::shared_ptr<Transport>& transport, const std::filesystem::path& folder) {
  const std::vector<TensorSpec> tensors{{.name = "weights", .elements = elements, .dtype = DType::float32}};
  const SharerOptions options{.bits = 2, .exchange = Exchange::sharded, .rollback = true, .threads = 1};
  Sharer sharer(transport, tensors, options);

  std::vector<float> discarded = gradient_of(7);
  sharer.average(std::array{view_of(discarded)});
  sharer.roll_back();

  Outcome outcome{.mean = gradient_of(transport->rank())};
  const Bucket bucket = sharer.bucket(std::array<std::size_t, 1>{0});
  sharer.start(bucket, std::array{view_of(outcome.mean)});
  sharer.wait();
  const SharerStats stats = sharer.stats();
  require(sharer.route().exchange == Exchange::sharded && transport->ranks() == ranks, "the route");
  require(stats.bytes_sent * 4 < stats.dense_bytes && stats.codec.dropped_norm == 0, "the statistics");
  sharer.save(folder);

  Sharer resumed(transport, tensors, options);
  const auto found = resumed.load(folder);
  require(found && found->exact && found->ranks == ranks, "the checkpoint");
  copy(resumed.residual("weights"), view_of(outcome.residual), nullptr);
  return outcome;
}

void share(const std::filesystem::path& folder) {
  const auto transports = in_process_transports(ranks, {.device = cpu, .timeout = Seconds(60)});
  std::array<Outcome, ranks> outcomes;
  {
    std::array<std::jthread, ranks> threads;
    for (int rank = 0; rank < ranks; ++rank) {
      threads[rank] = std::jthread([&, rank] { outcomes[rank] = run_rank(transports[rank], folder); });
    }
  }
  std::vector<float> owed(elements);
  for (int rank = 0; rank < ranks; ++rank) {
    require(outcomes[rank].mean == outcomes[0].mean, "all ranks get the same bits");
    const std::vector<float> gradient = gradient_of(rank);
    for (int i = 0; i < elements; ++i) owed[i] += (gradient[i] - outcomes[rank].residual[i]) / ranks;
  }
  require(outcomes[0].mean != std::vector<float>(elements), "something is delivered");
  for (int i = 0; i < elements; ++i)
    require(std::abs(owed[i] - outcomes[0].mean[i]) < 1e-5, "nothing is lost");
}

void use_the_codecs() {
  std::vector<float> values = gradient_of(0);
  Codec codec(cpu, {{"weights", elements}}, {.bits = 32, .step_size = 0.25});
  const Buffer message(cpu, DType::uint8, codec.message_bytes());
  codec.encode(std::array<ConstView, 1>{view_of(values)}, message.view(), nullptr);
  codec.decode_checked(message.view(), std::array{view_of(values)}, 1, nullptr);
  require(values[1] == 0.75F && inspect_message(message.view(), codec.tensors(), 32).largest_level == 4,
          "the native codec");

  std::array residual{0.5F, -1.25F, 0.25F};
  std::array<std::int32_t, 7> words{};
  nd4j::Codec(cpu, 3).encode(view_of(residual), std::nullopt, view_of(words), {.threshold = 0.5}, nullptr);
  require(words == std::array{2, 3, 0x3F000000, 0, 1, -2, 0}, "ND4J's codec");
  require(nd4j::inspect_message(view_of(words).slice(0, 6)).entries == 2, "ND4J's message");

  bool refused = false;
  try {
    const Codec unusable(cpu, {{"weights", elements}}, {.bits = 100});
  } catch (const Error& error) {
    refused = error.code() == ErrorCode::invalid_argument;
  }
  require(refused, "an error is caught by its type");
}

void use_memory(const std::filesystem::path& folder) {
  const std::array table{1.0, 2.0, 3.0, 4.0};
  ConstantCache cache(cpu, 1024);
  Workspace workspace(cpu, {.name = "client", .initial_bytes = 4096}, nullptr);
  Workspace::Scope scope(workspace);
  ScratchResource resource(scope);
  const std::pmr::vector<int> numbers(10, &resource);
  const Scratch narrow = Scratch::make(cpu, DType::float16, 4, nullptr);
  convert(*cache.get(view_of(table)), narrow.view(), nullptr);
  require(workspace.stats().peak == 512 && Workspace::find("client") == &workspace, "the workspace");

  save(folder / "table.npy", narrow.view(), {2, 2}, nullptr);
  const MirroredBuffer mirrored(cpu, load(folder / "table.npy", cpu).data);
  const auto reading = mirrored.read(nullptr);
  require(reading.view().as<Float16>()[1].bits == 0x4000, "an array file");
}

}  // namespace

int main(int count, char** words) try {
  require(count == 2, "one argument");
  share(words[1]);
  use_the_codecs();
  use_memory(words[1]);
  std::cout << "gradwire " << version() << '\n';
} catch (const std::exception& error) {
  require(false, error.what());
}
