#pragma once

#include <memory>
#include <string>

#include "cli/flags.hpp"
#include "cli/job.hpp"
#include "cli/report.hpp"

namespace gradwire::cli {

struct Help {
  std::string name;
  std::string summary;
  std::string example;  ///< One command line, or several separated by newlines.
};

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

  /// Runs on every rank, and writes nothing to stdout. Rank 0's report is printed once all have succeeded.
  /// Any rank may throw at any time.
  virtual void run(Job& job, Report& report) = 0;
};

[[nodiscard]] std::unique_ptr<Command> make_info_command();
[[nodiscard]] std::unique_ptr<Command> make_train_command();
[[nodiscard]] std::unique_ptr<Command> make_replay_command();

}  // namespace gradwire::cli
