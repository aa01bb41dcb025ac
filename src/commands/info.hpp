#pragma once

#include <optional>

#include "commands/answer.hpp"
#include "commands/command.hpp"

namespace gradwire::commands {

/// What the program knows of its job.
struct JobSize {
  int ranks = 0;
  int threads = 0;
};

[[nodiscard]] Help info_help();

/// The version, the CPU and CUDA. Without a job there are no ranks, and the threads are OpenMP's default.
[[nodiscard]] Answer info(const std::optional<JobSize>& job);

/// Adds a part that may be unavailable, such as NCCL, under `pointer` and as the fact `label`.
void add_availability(Answer& answer, const std::string& pointer, const std::string& label,
                      const std::string& version, const std::string& why_unavailable);

}  // namespace gradwire::commands
