// A program that uses what gradwire 0.2.0 added, which every later version must build and pass unchanged.

#include <array>
#include <cmath>
#include <gradwire/sharer.hpp>
#include <string>
#include <thread>
#include <vector>

#include "../require.hpp"

namespace {

using namespace gradwire;  // NOLINT(google-build-using-namespace): as users may.

constexpr int ranks = 3;
constexpr int elements = 150 * 200;

std::vector<float> gradient_of(int rank) {
  std::vector<float> gradient(elements);
  for (int i = 0; i < elements; ++i) gradient[i] = std::sin(static_cast<float>(i * (rank + 1)));
  return gradient;
}

struct Outcome {
  std::vector<float> mean;
  std::vector<float> residual = std::vector<float>(elements);
};

/// The last rank is a newcomer, which the others meet after one step.
Outcome run_rank(const std::shared_ptr<Transport>& first, const std::shared_ptr<Transport>& all) {
  const bool is_new = all->rank() == ranks - 1;
  Sharer sharer(first, {{.name = "weights", .elements = elements, .shape = {150, 200}}},
                {.bits = auto_bits,
                 .exchange = Exchange::gather,
                 .threads = 1,
                 .shaping = true,
                 .least_bits = 0.5,
                 .slack = 0.1,
                 .rebalance = false,
                 .pack_residuals = true});
  const Bucket bucket = sharer.bucket(std::array<std::size_t, 1>{0});
  require(sharer.budget().automatic, "the automatic budget");
  if (!is_new) {
    sharer.set_bits(dense_bits);
    std::vector<float> exact(elements, static_cast<float>(first->rank()));
    sharer.average(std::array{view_of(exact)});
    require(exact == std::vector(elements, 0.5F), "the dense mean");
    sharer.set_bits(2, std::array<std::string, 1>{"weights"});
  }
  const Regrouped found = sharer.regroup(all, {.afresh = false});
  require(found.steps == 1 && found.any_behind && found.source != ranks - 1 && found.lost == 0, "the group");
  require(found.behind == is_new && found.fresh == is_new, "this rank's place");
  require(sharer.budget().bits == dense_bits && sharer.budget().tensors.at(0) == 2, "the budget");

  std::vector<float> discarded = gradient_of(7);
  sharer.average(std::array{view_of(discarded)});
  sharer.applied(0.0F);

  Outcome outcome{.mean = gradient_of(all->rank())};
  sharer.start(bucket, std::array{view_of(outcome.mean)});
  sharer.collect();
  sharer.wait();
  std::vector<float> factors{1};
  sharer.applied(view_of(factors));
  require(sharer.usual_factors() == factors, "the usual factor");
  const Health health = sharer.health();
  require(sharer.route().shaped && health.tensors.at(0).gradient_norm > 100, "the health");
  copy(sharer.residual("weights", nullptr), view_of(outcome.residual), nullptr);
  return outcome;
}

}  // namespace

int main() {
  auto first = in_process_transports(ranks - 1);
  first.push_back(in_process_transports(1).front());
  const auto all = in_process_transports(ranks);
  std::array<Outcome, ranks> outcomes;
  {
    std::array<std::jthread, ranks> threads;
    for (int r = 0; r < ranks; ++r) {
      threads[r] = std::jthread([&, r] { outcomes[r] = run_rank(first[r], all[r]); });
    }
  }
  std::vector<float> lost = outcomes[0].mean;
  for (int r = 0; r < ranks; ++r) {
    require(outcomes[r].mean == outcomes[0].mean, "equal replicas");
    const std::vector<float> gradient = gradient_of(r);
    for (int i = 0; i < elements; ++i) lost[i] += (outcomes[r].residual[i] - gradient[i]) / ranks;
  }
  for (const float each : lost) require(std::abs(each) < 1e-3F, "the conservation law");
}
