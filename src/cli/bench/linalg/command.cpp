#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/bench/linalg/rig.hpp"
#include "cli/bench/local_bench.hpp"
#include "cli/host.hpp"

namespace gradwire::cli::bench {
namespace {

std::optional<double> gb_per_s(const LinalgRow& row) {
  if (!row.bytes) return std::nullopt;
  return static_cast<double>(*row.bytes) / row.ms / 1e6;
}

Json json_of(const LinalgRow& row) {
  return {{"routine", row.routine},
          {"operands", row.operands},
          {"ms", row.ms},
          {"baseline", row.bytes ? "copy" : "raw"},
          {"baseline_ms", row.baseline_ms},
          {"ratio", row.ms / row.baseline_ms},
          {"gb_per_s", gb_per_s(row).value_or(NAN)},
          {"verified", row.verified}};
}

Row cells_of(const LinalgRow& row) {
  return {row.routine,
          row.operands,
          fmt::format("{:.4f}", row.ms),
          row.bytes ? "copy" : "raw",
          fmt::format("{:.4f}", row.baseline_ms),
          fmt::format("{:.3f}", row.ms / row.baseline_ms),
          row.bytes ? fmt::format("{:.1f}", *gb_per_s(row)) : "-",
          row.bytes ? fmt::format("{:.0f}", 100 * row.baseline_ms / row.ms) : "-",
          row.verified ? "yes" : "NO"};
}

class BenchLinalg final : public LocalBench {
 public:
  [[nodiscard]] Help help() const override {
    return {"bench linalg",
            "Time linear algebra beside a copy and the raw library calls, and verify each result",
            "gradwire bench linalg --order 1024\ngradwire bench linalg --json"};
  }

  void declare(Flags& flags) override {
    LocalBench::declare(flags);
    flags.integer("--order", order_, 2, linalg::max_syev_order, "Rows and columns of the matrices");
  }

 private:
  void measure(const Job& job, Machine& machine, Report& report) override {
    const std::int64_t needed = LinalgRig::required_bytes(machine.device(), order_);
    require_memory(fmt::format("--order {} needs", order_), static_cast<double>(needed), machine.device(),
                   machine.free_bytes());
    linalg::set_cpu_threads(job.threads());
    LinalgRig rig(machine, order_);
    std::vector<LinalgRow> rows;
    job.note("measuring element-wise operations and reductions");
    measure_streaming(rig, rows);
    job.note("measuring gemv, gemm, getrf and syev");
    require_room_for_blas();
    measure_library(rig, rows);
    write(machine, rows, report);
  }

  void write(const Machine& machine, const std::vector<LinalgRow>& rows, Report& report) const {
    report_machine(machine, {{"matrices", fmt::format("{0} x {0}, float32", order_)}}, report);
    Json& json = report.json();
    json["order"] = order_;
    std::vector<Row> table;
    for (const LinalgRow& row : rows) {
      json["rows"].push_back(json_of(row));
      table.push_back(cells_of(row));
    }
    report.add_table(
        {"routine", "operands", "ms", "baseline", "its ms", "x baseline", "GB/s", "% of copy", "verified"},
        std::move(table));
    report_wrong_rows(std::ranges::count(rows, false, &LinalgRow::verified), rows.size(), report);
  }

  std::int64_t order_ = 4096;
};

}  // namespace
}  // namespace gradwire::cli::bench

namespace gradwire::cli {

std::unique_ptr<Command> make_bench_linalg_command() { return std::make_unique<bench::BenchLinalg>(); }

}  // namespace gradwire::cli
