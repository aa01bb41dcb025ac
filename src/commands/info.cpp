#include "commands/info.hpp"

#include <omp.h>

#include "commands/units.hpp"
#include "core/fail.hpp"

namespace gradwire::commands {
namespace {

/// Empty for 0.
std::string cuda_version(int code) { return code == 0 ? "" : concat(code / 1000, ".", code % 1000 / 10); }

void add_cuda(Answer& answer) {
  const CudaInfo cuda = cuda_info();
  const std::string driver = cuda_version(cuda.driver_version);
  add_availability(answer, "/cuda", "CUDA", cuda_version(cuda.version), cuda.why_unavailable);
  add_fields(answer.fields, "/cuda", {{"/driver_version", unless_empty(driver)}, {"/gpus", EmptyList{}}});
  if (!driver.empty()) answer.facts.push_back({"driver", "supports CUDA " + driver});
  for (int index = 0; const GpuInfo& gpu : cuda.gpus) {
    add_fields(answer.fields, concat("/cuda/gpus/", index),
               {{"/name", gpu.name},
                {"/compute_capability", std::int64_t{gpu.compute_capability}},
                {"/memory_bytes", gpu.memory_bytes}});
    answer.facts.push_back({name_of(Device::cuda(index++)), concat(gpu.name, ", sm_", gpu.compute_capability,
                                                                   ", ", format_bytes(gpu.memory_bytes))});
  }
}

}  // namespace

Help info_help() {
  return {"info", "Show versions and devices, and why anything is unavailable", "gradwire info --json"};
}

Answer info(const std::optional<JobSize>& job) {
  Answer answer;
  const auto add = [&](const char* pointer, const char* label, const auto& value) {
    answer.fields.push_back({pointer, value});
    answer.facts.push_back({label, concat(value)});
  };
  add("/version", "gradwire", std::string(version()));
  if (job) add("/ranks", "ranks", std::int64_t{job->ranks});
  add("/cpu/threads", "CPU threads", std::int64_t{job ? job->threads : omp_get_max_threads()});
  add("/cpu/simd", "SIMD", std::string(name_of(best_simd())));
  add_cuda(answer);
  return answer;
}

void add_availability(Answer& answer, const std::string& pointer, const std::string& label,
                      const std::string& version, const std::string& why_unavailable) {
  const bool available = why_unavailable.empty();
  add_fields(answer.fields, pointer,
             {{"/available", available},
              {"/why_unavailable", unless_empty(why_unavailable)},
              {"/version", unless_empty(version)}});
  answer.facts.push_back(
      {label,
       available ? version : concat(version, version.empty() ? "" : ", ", "unavailable: ", why_unavailable)});
}

}  // namespace gradwire::commands
