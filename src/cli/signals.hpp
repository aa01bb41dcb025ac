#pragma once

#include <cstdint>

// mpirun ends the survivors of a dead rank with SIGTERM, and schedulers announce the end of a job with it.
namespace gradwire::cli {

/// What a shell gives for a process that the signal ended.
[[nodiscard]] constexpr int status_after(int signal) { return 128 + signal; }

enum class OnSigterm : std::uint8_t {
  end_quietly,
  explain_and_end,  ///< Writes a line that names this rank and the likely causes.
  go_on,            ///< Writes a line, and leaves it to the program to ask stop_signal and to save its work.
                    ///< So does a first SIGINT, which otherwise ends the process.
};

/// Installs the handler, with explain_and_end. Call it once.
void handle_sigterm(int rank);

void on_sigterm(OnSigterm action);

/// SIGTERM or SIGINT if one has come under go_on, and otherwise 0.
[[nodiscard]] int stop_signal();

}  // namespace gradwire::cli
