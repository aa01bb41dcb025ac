#pragma once

// How a command describes itself to a parser: the program's, or that of `python -m gradwire`.

#include <functional>
#include <string>

namespace gradwire::commands {

struct Help {
  std::string name;  ///< "train", or "bench codec" for a member of a group that cli/command_line.cpp lists.
  std::string summary;
  std::string example;  ///< One command line, or several separated by newlines.
};

struct Flag {
  std::string name;        ///< "--bits", or "INPUT" for a positional argument.
  std::string value_name;  ///< "FILE". Empty for a flag that takes no value.
  std::string help;
  bool required = false;
  std::function<void(const std::string&)> assign;  ///< Throws Error if the text is not a valid value.
};

}  // namespace gradwire::commands
