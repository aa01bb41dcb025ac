#pragma once

#include "cli/bench/machine.hpp"
#include "cli/gpu.hpp"
#include "cli/job.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli::bench {

/// For a benchmark of one process. `device` is "auto", "cpu" or "cuda".
[[nodiscard]] inline std::unique_ptr<Machine> choose_machine(const std::string& device, const Job& job) {
  if (device == "cpu") return make_cpu_machine(job.threads());
  if (const CudaInfo cuda = cuda_info(); cuda.gpus.empty()) {
    if (device == "auto") return make_cpu_machine(job.threads());
    throw Error(ErrorCode::unavailable, "--device cuda needs a GPU: " + cuda.why_unavailable);
  }
  static_cast<void>(claim_gpu(Device::cuda()));
  return make_cuda_machine(Device::cuda());
}

}  // namespace gradwire::cli::bench
