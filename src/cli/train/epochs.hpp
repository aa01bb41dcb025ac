#pragma once

#include <filesystem>
#include <optional>

#include "cli/job.hpp"
#include "cli/train/trainer.hpp"

namespace gradwire::cli::train {

/// Collective. Trains to the last epoch, with a line of progress for each.
///
/// Unless `checkpoint` is empty it first resumes from that directory, if there is anything to resume from,
/// and returns what it found. It saves there after each epoch. If any rank gets SIGTERM or SIGINT, all save
/// after the same step, and the job ends with that signal's status.
std::optional<Origin> run_epochs(Trainer& trainer, Job& job, const std::filesystem::path& checkpoint);

}  // namespace gradwire::cli::train
