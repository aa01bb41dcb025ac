#include "cli/train/epochs.hpp"

#include <fmt/core.h>

#include <cmath>
#include <csignal>

#include "cli/paths.hpp"
#include "cli/refuse.hpp"
#include "cli/sharing_report.hpp"
#include "cli/signals.hpp"

namespace gradwire::cli::train {
namespace {

std::optional<Origin> resume(Trainer& trainer, Job& job, const std::filesystem::path& checkpoint) {
  const std::optional<Origin> origin = trainer.load(checkpoint);
  if (!trainer.finished()) require_writable_directory(checkpoint, trainer.checkpoint_bytes());
  job.meet();
  if (!origin) return origin;
  job.note(fmt::format("resuming from '{}' after step {} of {}", checkpoint.string(), origin->steps,
                       trainer.total_steps()));
  job.note(choice_note(trainer.budget()));
  if (!origin->exact) job.note(averaged_residuals_note(origin->ranks));
  if (origin->epochs != trainer.settings().epochs) {
    job.note(
        fmt::format("--epochs was {}; the learning rate follows the new schedule from here", origin->epochs));
  }
  return origin;
}

/// Trains to the end of the epoch. Returns false if it stopped for a signal, which it heeds only if
/// `stoppable`.
bool run_steps(Trainer& trainer, Job& job, bool stoppable) {
  do {
    const auto guard = job.guard_step();
    const bool was_measuring = trainer.budget().measuring;
    trainer.step();
    if (was_measuring) job.note(choice_note(trainer.budget()));
    if (stoppable) {
      // SIGKILL follows soon, so the GPU must have no backlog of steps.
      trainer.synchronize();
      if (job.any(stop_signal() != 0)) return false;
    }
  } while (!trainer.between_epochs());
  return true;
}

void require_finite(const Score& score, const Trainer& trainer) {
  if (std::isfinite(score.loss)) return;
  refuse(fmt::format("training diverged in epoch {}; {} may help", trainer.epoch(),
                     trainer.settings().sharing.nd4j ? "a lower threshold" : "more --bits"));
}

}  // namespace

std::optional<Origin> run_epochs(Trainer& trainer, Job& job, const std::filesystem::path& checkpoint) {
  const bool saving = !checkpoint.empty();
  const std::optional<Origin> origin = saving ? resume(trainer, job, checkpoint) : std::nullopt;
  if (saving) on_sigterm(OnSigterm::go_on);

  const std::int64_t epochs = trainer.settings().epochs;
  while (!trainer.finished()) {
    const bool stopped = !run_steps(trainer, job, saving);
    const Score score = trainer.take_score();
    require_finite(score, trainer);
    if (saving) trainer.save(checkpoint);
    if (stopped) {
      const bool terminated = job.any(stop_signal() == SIGTERM);
      job.fail(fmt::format("stopped by {} after step {} of {}, and saved in '{}'",
                           terminated ? "SIGTERM" : "SIGINT", trainer.steps(), trainer.total_steps(),
                           checkpoint.string()),
               status_after(terminated ? SIGTERM : SIGINT));
    }
    job.note(fmt::format("epoch {:>{}}/{}  loss {:.4f}  training accuracy {:.4f}  {:.1f} s", trainer.epoch(),
                         fmt::formatted_size("{}", epochs), epochs, score.loss, score.accuracy,
                         trainer.seconds()));
  }
  on_sigterm(OnSigterm::explain_and_end);
  return origin;
}

}  // namespace gradwire::cli::train
