#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "commands/command.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli {

using commands::Flag;

/// Collects a subcommand's flags. Targets must outlive the run; the help shows their present values as
/// defaults.
class Flags {
 public:
  void add(Flag flag) { flags_.push_back(std::move(flag)); }

  void text(std::string name, std::string value_name, std::string& target, const std::string& help);
  void required_text(std::string name, std::string value_name, std::string& target, std::string help);

  /// Both bounds are allowed. An integer may be written in any form of read_count.
  void integer(std::string name, std::int64_t& target, std::int64_t low, std::int64_t high,
               const std::string& help);
  void number(std::string name, double& target, double low, double high, const std::string& help);

  /// Like the two above, with no default: the target stays empty unless the flag is given.
  void integer(std::string name, std::optional<std::int64_t>& target, std::int64_t low, std::int64_t high,
               std::string help);
  void number(std::string name, std::optional<double>& target, double low, double high, std::string help);

  void choice(std::string name, std::string& target, const std::vector<std::string>& choices,
              const std::string& help);

  /// Takes no value, and sets the target to the opposite of its default.
  void toggle(std::string name, bool& target, std::string help);

  /// --NAME and --no-NAME.
  void on_or_off(const std::string& name, bool& target, std::string on_help, std::string off_help);

  /// --bits, which takes a number, auto or dense.
  void bits(double& target);

  /// --exchange, the budget, and two flags each for the guard, for shaping and for rebalancing.
  void sharer_options(SharerOptions& target);

  /// --timeout. The program starts the Job with it too.
  void timeout(double& seconds);

  /// The program calls `action` once the flags are set, and before it starts the Job.
  void before_mpi(std::function<void()> action) { before_mpi_ = std::move(action); }
  [[nodiscard]] const std::function<void()>& action_before_mpi() const { return before_mpi_; }

  /// Null if there is no --timeout.
  [[nodiscard]] const double* timeout_target() const { return timeout_; }
  [[nodiscard]] const std::vector<Flag>& all() const { return flags_; }

 private:
  void one_of(std::string name, const std::vector<std::string>& choices, std::string_view initial,
              const std::string& help, std::function<void(std::size_t)> select);

  std::vector<Flag> flags_;
  const double* timeout_ = nullptr;
  std::function<void()> before_mpi_;
};

}  // namespace gradwire::cli
