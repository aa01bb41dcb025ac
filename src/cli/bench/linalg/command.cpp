#include "cli/command.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/bench/choose_machine.hpp"
#include "cli/bench/linalg/rig.hpp"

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

class BenchLinalg final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"bench linalg",
            "Time linear algebra beside a copy and the raw library calls, and verify each result",
            "gradwire bench linalg --size 1024\ngradwire bench linalg --json"};
  }

  void declare(Flags& flags) override {
    flags.choice("--device", device_, {"auto", "cpu", "cuda"}, "auto is cuda if there is a GPU");
    flags.integer("--size", size_, 2, linalg::max_syev_order, "Rows and columns of the matrices");
  }

  void run(Job& job, Report& report) override {
    if (job.size() > 1) job.note("bench linalg measures rank 0 alone");
    if (job.rank() != 0) return;
    const std::unique_ptr<Machine> machine = choose_machine(device_, job);
    const std::int64_t needed = LinalgRig::required_bytes(machine->device(), size_);
    if (const std::int64_t free = machine->free_bytes(); needed > free) {
      throw Error(ErrorCode::out_of_memory,
                  fmt::format("out of memory: --size {} needs about {}, and {} has {} free", size_,
                              format_bytes(needed), name_of(machine->device()), format_bytes(free)));
    }
    linalg::set_cpu_threads(job.threads());
    LinalgRig rig(*machine, size_);
    std::vector<LinalgRow> rows;
    job.note("measuring element-wise operations and reductions");
    measure_streaming(rig, rows);
    job.note("measuring gemv, gemm, getrf and syev");
    measure_library(rig, rows);
    write(*machine, rows, report);
  }

 private:
  void write(const Machine& machine, const std::vector<LinalgRow>& rows, Report& report) const {
    const bool cuda = machine.device().is_cuda();
    Json& json = report.json();
    json["device"] = cuda ? "cuda" : "cpu";
    json["device_name"] = machine.name();
    json["threads"] = cuda ? Json() : Json(machine.threads());
    json["size"] = size_;
    std::vector<Row> table;
    for (const LinalgRow& row : rows) {
      json["rows"].push_back(json_of(row));
      table.push_back(cells_of(row));
    }
    std::vector<Row> facts{{"device", machine.name()},
                           {"matrices", fmt::format("{0} x {0}, float32", size_)}};
    if (!cuda) facts.push_back({"threads", std::to_string(machine.threads())});
    report.add_facts(facts);
    report.add_table(
        {"routine", "operands", "ms", "baseline", "its ms", "x baseline", "GB/s", "% of copy", "verified"},
        std::move(table));
    if (const auto wrong = std::ranges::count(rows, false, &LinalgRow::verified); wrong > 0) {
      report.set_failure(fmt::format("{} of {} rows gave a wrong result", wrong, rows.size()));
    }
  }

  std::string device_ = "auto";
  std::int64_t size_ = 4096;
};

}  // namespace
}  // namespace gradwire::cli::bench

namespace gradwire::cli {

std::unique_ptr<Command> make_bench_linalg_command() { return std::make_unique<bench::BenchLinalg>(); }

}  // namespace gradwire::cli
