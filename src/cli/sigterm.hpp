#pragma once

#include <cstdint>

// mpirun ends the survivors of a dead rank with SIGTERM, and schedulers announce the end of a job with it.
namespace gradwire::cli {

/// What a shell gives for a process that SIGTERM ended.
inline constexpr int sigterm_status = 143;

enum class OnSigterm : std::uint8_t {
  end_quietly,
  explain_and_end,  ///< Writes a line that names this rank and the likely causes.
  go_on,            ///< Writes a line, and leaves it to the program to ask got_sigterm and to save its work.
};

/// Installs the handler, with explain_and_end. Call it once.
void handle_sigterm(int rank);

void on_sigterm(OnSigterm action);

[[nodiscard]] bool got_sigterm();

}  // namespace gradwire::cli
