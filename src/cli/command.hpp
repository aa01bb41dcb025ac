#pragma once

#include <memory>
#include <string>

#include "cli/flags.hpp"
#include "cli/job.hpp"
#include "cli/refuse.hpp"
#include "cli/report.hpp"

namespace gradwire::cli {

using commands::Help;

/// A subcommand. The program gives it --help and --json, prints its report, and reports what it throws.
class Command {
 public:
  Command() = default;
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  [[nodiscard]] virtual Help help() const = 0;

  /// Binds flags to members. Their present values are the defaults.
  virtual void declare(Flags& flags) = 0;

  /// Throws if the flags that were given do not fit together. That is a usage error.
  virtual void check_flags() const {}

  /// Runs on every rank, and writes nothing to stdout. Rank 0's report is printed once all have succeeded.
  /// Any rank may throw at any time.
  virtual void run(Job& job, Report& report) = 0;
};

/// A subcommand that is one process. It runs without MPI, and refuses to be one of several ranks.
class Tool : public Command {
 public:
  virtual void run_alone(Report& report) = 0;

  void run(Job& job, Report& report) final {
    if (job.ranks() > 1) {
      refuse(help().name + " is a single process; run it without mpirun");
    }
    run_alone(report);
  }
};

[[nodiscard]] std::unique_ptr<Command> make_info_command();
[[nodiscard]] std::unique_ptr<Command> make_train_command();
[[nodiscard]] std::unique_ptr<Command> make_replay_command();
[[nodiscard]] std::unique_ptr<Command> make_encode_command();
[[nodiscard]] std::unique_ptr<Command> make_decode_command();
[[nodiscard]] std::unique_ptr<Command> make_inspect_command();
[[nodiscard]] std::unique_ptr<Command> make_convert_command();
[[nodiscard]] std::unique_ptr<Command> make_bench_codec_command();
[[nodiscard]] std::unique_ptr<Command> make_bench_step_command();
[[nodiscard]] std::unique_ptr<Command> make_bench_exchange_command();
[[nodiscard]] std::unique_ptr<Command> make_bench_memory_command();
[[nodiscard]] std::unique_ptr<Command> make_bench_linalg_command();
[[nodiscard]] std::unique_ptr<Command> make_plan_command();

}  // namespace gradwire::cli
