#include "cli/connection.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <tuple>

#include "cli/environment.hpp"
#include "cli/gpu.hpp"
#include "cli/refuse.hpp"
#include "cli/units.hpp"
#include "core/rank_groups.hpp"
#include "gradwire/mpi.hpp"
#include "gradwire/nccl.hpp"

namespace gradwire::cli {
namespace {

/// Collective. Takes why this rank lacks something, or "", and gives the ranks that have each reason.
std::vector<RankGroup<std::string>> ranks_without(Job& job, const std::string& why) {
  auto groups = group_ranks(job.gather(why));
  std::erase_if(groups, [](const auto& group) { return group.value.empty(); });
  return groups;
}

Device gpu_for(std::ptrdiff_t local_rank, const CudaInfo& cuda) {
  return Device::cuda(static_cast<int>(local_rank % std::ssize(cuda.gpus)));
}

Device choose_device(Job& job, const Placement& placement) {
  if (placement.device == "cpu") {
    if (placement.transport == "nccl") refuse("--transport nccl needs a GPU, and --device is cpu");
    return Device::cpu();
  }
  const CudaInfo cuda = cuda_info();
  if (cuda.gpus.empty()) {
    if (placement.device == "cuda") refuse("--device cuda needs a GPU: " + cuda.why_unavailable);
    if (placement.transport == "nccl") refuse("--transport nccl needs a GPU: " + cuda.why_unavailable);
  }
  if (const auto without = ranks_without(job, cuda.why_unavailable); !without.empty()) {
    // On machines that have no driver, nobody expects a GPU.
    if (cuda.driver_version != 0 || std::ssize(without[0].ranks) < job.ranks()) {
      job.note(fmt::format("all ranks use the CPU, since there is no GPU for {}: {}",
                           name_ranks(without[0].ranks), without[0].value));
    }
    return Device::cpu();
  }
  const std::vector<int>& host = job.host_ranks();
  const std::ptrdiff_t place = std::ranges::find(host, job.rank()) - host.begin();
  return gpu_for(Job::announced_local_rank().value_or(place), cuda);
}

/// Collective. Claims this rank's GPU, and tells whether any GPU of the job serves several ranks.
bool claim_and_check_sharing(Job& job, Device gpu) {
  return group_ranks(job.gather(claim_gpu(gpu))).size() < static_cast<std::size_t>(job.ranks());
}

/// NCCL refuses two ranks on one GPU of one host, so each process poses as a host, and they talk over
/// sockets. NCCL reads these variables once, when it starts.
void pose_as_separate_hosts(const Job& job) {
  default_environment("NCCL_HOSTID", fmt::format("gradwire-rank-{}", job.rank()));
  if (job.host_ranks().size() == static_cast<std::size_t>(job.ranks())) {
    default_environment("NCCL_SOCKET_IFNAME", "lo");
    default_environment("NCCL_IB_DISABLE", "1");
  }
}

}  // namespace

void Placement::declare(Flags& flags) {
  flags.before_mpi([this] { claim_gpu_early(); });
  flags.choice("--device", device, {"auto", "cpu", "cuda"}, "auto is cuda if every rank has a GPU");
  flags.choice("--transport", transport, {"auto", "mpi", "nccl"}, "auto is nccl if ranks have a GPU each");
  flags.timeout(timeout);
  flags.integer("--ranks-per-node", ranks_per_node, 1, std::numeric_limits<int>::max(),
                "Take each N ranks in a row as a node [default: the ranks of a host]");
}

void Placement::claim_gpu_early() const {
  const std::optional<int> local_rank = Job::announced_local_rank();
  if (device == "cpu" || !local_rank) return;
  try {
    if (const CudaInfo cuda = cuda_info(); !cuda.gpus.empty())
      std::ignore = claim_gpu(gpu_for(*local_rank, cuda));
  } catch (
      const Error&) {  // NOLINT(bugprone-empty-catch): connect meets it again, and can tell the other ranks.
  }
}

SharerOptions Connection::place(SharerOptions options) const {
  options.threads = threads;
  options.node = node;
  return options;
}

std::string Connection::summary() const {
  const bool cuda = transport->device().is_cuda();
  std::string text = fmt::format("{} on {} over {}", counted(transport->ranks(), "rank"),
                                 cuda ? "cuda" : "cpu", transport->name());
  if (shared_gpu) text += ", ranks share a GPU";
  if (!cuda) text += fmt::format(", {} a rank", counted(threads, "thread"));
  if (crowded) text += ", more ranks than cores";
  return text;
}

void Connection::describe(Json& json) const {
  json["ranks"] = transport->ranks();
  json["device"] = transport->device().is_cuda() ? "cuda" : "cpu";
  json["transport"] = transport->name();
  json["threads"] = threads;
  json["shared_gpu"] = shared_gpu;
}

Connection connect(Job& job, const Placement& placement) {
  job.require_same("--device", placement.device);
  job.require_same("--transport", placement.transport);
  const std::optional<std::int64_t>& per_node = placement.ranks_per_node;
  job.require_same("--ranks-per-node", per_node ? std::to_string(*per_node) : "");
  const TransportOptions options{.device = choose_device(job, placement),
                                 .timeout = Seconds(placement.timeout)};
  Connection connection{.threads = job.threads(), .crowded = job.any(job.crowded())};
  if (per_node) connection.node = static_cast<int>(job.rank() / *per_node);

  bool use_nccl = false;
  if (options.device.is_cuda()) {
    connection.shared_gpu = claim_and_check_sharing(job, options.device);
    const auto without = ranks_without(job, nccl_info().why_unavailable);
    if (placement.transport == "nccl") {
      if (!without.empty()) refuse("--transport nccl is unavailable: " + without[0].value);
      use_nccl = true;
    } else if (placement.transport == "auto") {
      use_nccl = without.empty() && job.ranks() > 1 && !connection.shared_gpu;
    }
  }
  if (use_nccl && connection.shared_gpu) {
    job.note("ranks share a GPU, so NCCL runs over sockets and its timings say nothing about separate GPUs");
    pose_as_separate_hosts(job);
  }
  connection.transport =
      use_nccl ? nccl_transport(MPI_COMM_WORLD, options) : mpi_transport(MPI_COMM_WORLD, options);
  job.keep(connection.transport);
  return connection;
}

}  // namespace gradwire::cli
