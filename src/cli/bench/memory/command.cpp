#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/bench/local_bench.hpp"
#include "cli/bench/memory/measures.hpp"
#include "cli/units.hpp"

namespace gradwire::cli::bench {
namespace {

class BenchMemory final : public LocalBench {
 public:
  [[nodiscard]] Help help() const override {
    return {"bench memory",
            "Time a workspace beside other allocators, and count a training step's allocations",
            "gradwire bench memory\ngradwire bench memory --device cpu --json"};
  }

 private:
  void measure(const Job& /*job*/, Machine& machine, Report& report) override {
    const std::vector<AllocatorRow> rows = time_allocators(machine.device());
    const TrainingRow training = count_training_allocations(machine.device());

    Json& json = report.json();
    std::vector<Row> table;
    for (const AllocatorRow& row : rows) {
      const double ratio = row.ns / rows.front().ns;
      json["rows"].push_back(
          {{"allocator", row.allocator}, {"ns", row.ns}, {"ratio", ratio}, {"verified", row.verified}});
      table.push_back({row.allocator, fmt::format("{:.2f}", row.ns), fmt::format("{:.2f}", ratio),
                       row.verified ? "yes" : "NO"});
      if (!row.verified) report.set_failure(row.allocator + " gave ranges that overlap or are not aligned");
    }
    json["training"] = {{"learned_bytes", training.capacity},
                        {"first_step_allocations", training.while_learning},
                        {"later_steps", training.later_steps},
                        {"later_allocations", training.in_later_steps}};
    report.add_facts(
        {{"device", machine.name()},
         {"first training step", fmt::format("{} buffers allocated; the workspace learns {}",
                                             training.while_learning, format_bytes(training.capacity))},
         {fmt::format("next {} steps", training.later_steps),
          fmt::format("{} buffers allocated", training.in_later_steps)}});
    report.add_table({"allocator", "ns a request", "x workspace", "verified"}, std::move(table));
  }
};

}  // namespace
}  // namespace gradwire::cli::bench

namespace gradwire::cli {

std::unique_ptr<Command> make_bench_memory_command() { return std::make_unique<bench::BenchMemory>(); }

}  // namespace gradwire::cli
