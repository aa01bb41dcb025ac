#include "commands/info.hpp"

#include <fmt/core.h>

#include "cli/command.hpp"
#include "gradwire/mpi.hpp"
#include "gradwire/nccl.hpp"

namespace gradwire::cli {
namespace {

/// Empty for 0.
std::string nccl_version(int code) {
  return code == 0 ? "" : fmt::format("{}.{}.{}", code / 10000, code % 10000 / 100, code % 100);
}

class Info final : public Command {
 public:
  [[nodiscard]] Help help() const override { return commands::info_help(); }

  void declare(Flags& /*flags*/) override {}

  void run(Job& job, Report& report) override {
    commands::Answer answer = commands::info(commands::JobSize{job.ranks(), job.threads()});

    const MpiInfo mpi = mpi_info();
    add_fields(answer.fields, "/mpi", {{"/version", mpi.version}, {"/cuda_aware", mpi.cuda_aware}});
    answer.facts.push_back({"MPI", mpi.version + (mpi.cuda_aware ? ", CUDA-aware" : ", not CUDA-aware")});

    const NcclInfo nccl = nccl_info();
    add_availability(answer, "/nccl", "NCCL", nccl_version(nccl.version), nccl.why_unavailable);
    report.add(answer);
  }
};

}  // namespace

std::unique_ptr<Command> make_info_command() { return std::make_unique<Info>(); }

}  // namespace gradwire::cli
