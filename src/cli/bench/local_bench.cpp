#include "cli/bench/local_bench.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/gpu.hpp"

namespace gradwire::cli::bench {
namespace {

std::unique_ptr<Machine> choose_machine(const std::string& device, const Job& job) {
  if (device == "cpu") return make_cpu_machine(job.threads());
  if (const CudaInfo cuda = cuda_info(); cuda.gpus.empty()) {
    if (device == "cuda") refuse("--device cuda needs a GPU: " + cuda.why_unavailable);
    if (cuda.driver_version != 0) job.note("using the CPU, since there is no GPU: " + cuda.why_unavailable);
    return make_cpu_machine(job.threads());
  }
  static_cast<void>(claim_gpu(Device::cuda()));
  return make_cuda_machine(Device::cuda());
}

}  // namespace

void LocalBench::declare(Flags& flags) {
  flags.choice("--device", device_, {"auto", "cpu", "cuda"}, "auto is cuda if there is a GPU");
}

void LocalBench::run(Job& job, Report& report) {
  if (job.ranks() > 1) job.note(help().name + " measures rank 0 alone");
  if (job.rank() != 0) return;
  const std::unique_ptr<Machine> machine = choose_machine(device_, job);
  report.json()["device"] = machine->device().is_cuda() ? "cuda" : "cpu";
  report.json()["device_name"] = machine->name();
  measure(job, *machine, report);
}

void report_machine(const Machine& machine, std::vector<Row> facts, Report& report) {
  const bool cuda = machine.device().is_cuda();
  report.json()["threads"] = cuda ? Json() : Json(machine.threads());
  facts.insert(facts.begin(), {"device", machine.name()});
  if (!cuda) facts.push_back({"threads", std::to_string(machine.threads())});
  report.add_facts(facts);
}

void report_wrong_rows(std::int64_t wrong, std::size_t rows, Report& report) {
  if (wrong > 0) report.set_failure(fmt::format("{} of {} rows gave a wrong result", wrong, rows));
}

}  // namespace gradwire::cli::bench
