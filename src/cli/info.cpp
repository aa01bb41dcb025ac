#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/command.hpp"
#include "cli/units.hpp"
#include "gradwire/mpi.hpp"
#include "gradwire/nccl.hpp"

namespace gradwire::cli {
namespace {

/// Empty for 0.
std::string cuda_version(int code) {
  return code == 0 ? "" : fmt::format("{}.{}", code / 1000, code % 1000 / 10);
}

std::string nccl_version(int code) {
  return code == 0 ? "" : fmt::format("{}.{}.{}", code / 10000, code % 10000 / 100, code % 100);
}

Json availability(const std::string& version, const std::string& why_unavailable) {
  return {{"available", why_unavailable.empty()},
          {"why_unavailable", text_or_null(why_unavailable)},
          {"version", text_or_null(version)}};
}

std::string availability_text(const std::string& version, const std::string& why_unavailable) {
  if (why_unavailable.empty()) return version;
  return fmt::format("{}{}unavailable: {}", version, version.empty() ? "" : ", ", why_unavailable);
}

void add_cuda(Json& json, std::vector<Row>& facts) {
  const CudaInfo cuda = cuda_info();
  const std::string runtime = cuda_version(cuda.version);
  const std::string driver = cuda_version(cuda.driver_version);
  json = availability(runtime, cuda.why_unavailable);
  json["driver_version"] = text_or_null(driver);
  json["gpus"] = Json::array();
  facts.push_back({"CUDA", availability_text(runtime, cuda.why_unavailable)});
  if (!driver.empty()) facts.push_back({"driver", fmt::format("supports CUDA {}", driver)});
  int index = 0;
  for (const GpuInfo& gpu : cuda.gpus) {
    json["gpus"].push_back({{"name", gpu.name},
                            {"compute_capability", gpu.compute_capability},
                            {"memory_bytes", gpu.memory_bytes}});
    facts.push_back(
        {name_of(Device::cuda(index++)),
         fmt::format("{}, sm_{}, {}", gpu.name, gpu.compute_capability, format_bytes(gpu.memory_bytes))});
  }
}

class Info final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"info", "Show versions and devices, and why anything is unavailable", "gradwire info --json"};
  }

  void declare(Flags& /*flags*/) override {}

  void run(Job& job, Report& report) override {
    const std::string_view simd = name_of(best_simd());
    Json& json = report.json();
    json["version"] = version();
    json["ranks"] = job.ranks();
    json["cpu"] = {{"simd", simd}, {"threads", job.threads()}};
    std::vector<Row> facts{{"gradwire", std::string(version())},
                           {"ranks", std::to_string(job.ranks())},
                           {"CPU threads", std::to_string(job.threads())},
                           {"SIMD", std::string(simd)}};

    add_cuda(json["cuda"], facts);

    const MpiInfo mpi = mpi_info();
    json["mpi"] = {{"version", mpi.version}, {"cuda_aware", mpi.cuda_aware}};
    facts.push_back({"MPI", mpi.version + (mpi.cuda_aware ? ", CUDA-aware" : ", not CUDA-aware")});

    const NcclInfo nccl = nccl_info();
    json["nccl"] = availability(nccl_version(nccl.version), nccl.why_unavailable);
    facts.push_back({"NCCL", availability_text(nccl_version(nccl.version), nccl.why_unavailable)});
    report.add_facts(facts);
  }
};

}  // namespace

std::unique_ptr<Command> make_info_command() { return std::make_unique<Info>(); }

}  // namespace gradwire::cli
