// The benchmarks' checks must be able to fail.

#include <algorithm>
#include <array>
#include <functional>
#include <thread>

#include "cli/bench/codec_rows.hpp"
#include "cli/bench/verification.hpp"
#include "gradwire/sharer.hpp"
#include "support/devices.hpp"

namespace gradwire::cli::bench {
namespace {

using testing::HasSubstr;

constexpr std::int64_t elements = 100'003;
constexpr int steps = 11;

/// What one rank held around its last step.
struct Vectors {
  std::vector<float> gradient, owed_before, owed_after, result;
};
using Ranks = std::array<Vectors, 3>;

Vectors run_rank(const std::shared_ptr<Transport>& transport) {
  const auto machine = make_cpu_machine(1);
  const Gradients gradients = Gradients::heavy_tailed(*machine);
  Sharer sharer(transport, {{"g", elements}}, {.exchange = Exchange::gather, .threads = 1});
  Vectors last{.result = std::vector<float>(elements)};
  for (int step = 0; step < steps; ++step) {
    gradients.write((step * transport->ranks()) + transport->rank(), view_of(last.result));
    last.gradient = last.result;
    last.owed_before = test::download(sharer.residual("g"), nullptr);
    sharer.average(std::array{view_of(last.result)});
  }
  last.owed_after = test::download(sharer.residual("g"), nullptr);
  return last;
}

class BenchChecks : public test::DeviceTest {
 protected:
  static std::unique_ptr<Machine> make_machine() {
    return device().is_cuda() ? make_cuda_machine(device()) : make_cpu_machine(2);
  }

  static Ranks real_step() {
    Ranks ranks;
    std::vector<std::jthread> threads;
    for (const auto& transport : in_process_transports(std::tuple_size_v<Ranks>)) {
      threads.emplace_back([&ranks, transport] { ranks.at(transport->rank()) = run_rank(transport); });
    }
    threads.clear();
    return ranks;
  }
};

TEST_P(BenchChecks, FindEachKindOfFault) {
  const auto machine = make_machine();
  const Ranks real = real_step();
  const auto digest = [&](const std::vector<float>& values) {
    return machine->digest(test::upload(values, device()).view(), 0);
  };
  // `damage` is done on the first `count` ranks.
  const auto fault_after = [&](std::size_t count, const std::function<void(Vectors&)>& damage) {
    std::vector<Account> accounts;
    for (Vectors rank : real) {
      if (accounts.size() < count) damage(rank);
      accounts.push_back(
          {digest(rank.gradient), digest(rank.owed_before), digest(rank.owed_after), digest(rank.result)});
    }
    return find_fault(accounts, {.bits = 1, .equal_replicas = true});
  };

  EXPECT_EQ(fault_after(0, {}), "");
  EXPECT_THAT(fault_after(1, [](Vectors& v) { v.result.back() = std::nextafter(v.result.back(), 1e9F); }),
              HasSubstr("ranks 0 and 1 differ"));
  EXPECT_THAT(fault_after(3, [](Vectors& v) { v.result[7] += 0.1F; }), HasSubstr("do not add up"));
  EXPECT_THAT(fault_after(3, [](Vectors& v) { v.result[7] = NAN; }), HasSubstr("do not add up"));
  EXPECT_THAT(fault_after(3, [](Vectors& v) { std::ranges::reverse(v.result); }), HasSubstr("do not add up"));
  EXPECT_THAT(fault_after(1, [](Vectors& v) { v.owed_after.back() += 0.3F; }), HasSubstr("do not add up"));

  // The last two obey the conservation law.
  const auto send_nothing = [](Vectors& v) {
    std::ranges::transform(v.owed_before, v.gradient, v.owed_after.begin(), std::plus());
    std::ranges::fill(v.result, 0.0F);
  };
  const auto hoard = [](Vectors& v) {
    for (std::int64_t i = 0; i < elements; ++i) {
      const float backlog = std::sqrt(float{steps}) * v.gradient[i];
      v.owed_before[i] += backlog;
      v.owed_after[i] += backlog;
    }
  };
  EXPECT_THAT(fault_after(3, send_nothing), HasSubstr("all zeros"));
  EXPECT_THAT(fault_after(3, hoard), HasSubstr("the residual has grown"));
}

TEST_P(BenchChecks, DigestsOfPartsAddUp) {
  const auto machine = make_machine();
  const Buffer twos = test::upload(std::vector(elements, BFloat16{0x4000}), device());
  Digest whole = machine->digest(twos.view().slice(0, 5), 0);
  whole.join(machine->digest(twos.view().slice(5, 0), 5));
  whole.join(machine->digest(twos.view().slice(5, elements - 5), 5));
  Digest expected;
  for (std::int64_t index = 0; index < elements; ++index) expected.take(index, 2);
  EXPECT_EQ(whole.squares, 4.0 * elements);
  EXPECT_EQ(whole.hash, expected.hash);
  EXPECT_NEAR(whole.projection, expected.projection, 1e-6);
}

/// The native codec takes 2^127 for an overflow, and gives NaN. The program refuses such an input.
TEST_P(BenchChecks, CodecRowsOfNanAreNotVerified) {
  const std::filesystem::path path = testing::TempDir() + "bench_test_" + name_of(device()) + ".npy";
  std::vector<float> values(5000, 1);
  values.back() = 0x1p127F;
  save(path, view_of(values), {5000}, nullptr);
  ArrayReader file(path);
  const auto machine = make_machine();
  std::vector<Measurement> rows;
  measure_native(*machine, Gradients::recorded(*machine, file, 5000), Layout::flat(5000), {{1}}, rows);
  std::filesystem::remove(path);
  ASSERT_EQ(rows.size(), 3U);
  for (const Measurement& row : rows) EXPECT_FALSE(row.verified());
}

GRADWIRE_ON_ALL_DEVICES(BenchChecks);

}  // namespace
}  // namespace gradwire::cli::bench
