#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "cli/command.hpp"

namespace gradwire::cli {

/// What a command line asks for: a command to run, else a text to print, else nothing but an error.
struct Request {
  Command* command = nullptr;
  bool json = false;
  Seconds timeout = default_timeout;
  std::function<void()> before_mpi;  ///< May be empty.
  std::string text;                  ///< Help, or the version.
  std::string error;
};

/// Sets the flags of the command that is named.
[[nodiscard]] Request parse_command_line(int argc, const char* const* argv,
                                         std::span<const std::unique_ptr<Command>> commands);

}  // namespace gradwire::cli
