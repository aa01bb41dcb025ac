#include "cli/command_line.hpp"

#include <CLI/CLI.hpp>
#include <map>
#include <sstream>

#include "gradwire/error.hpp"

namespace gradwire::cli {
namespace {

std::string example_section(const std::string& example) {
  std::string text = "Example:";
  std::istringstream lines(example);
  for (std::string line; std::getline(lines, line);) text += "\n  " + line;
  return text;
}

void add_flag(CLI::App& app, const Flag& flag) {
  const auto assign = [flag](const std::string& text) {
    try {
      flag.assign(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(flag.name, error.what());
    }
  };
  if (flag.value_name.empty()) {
    app.add_flag_callback(flag.name, [assign] { assign(""); }, flag.help)->disable_flag_override();
  } else {
    app.add_option_function<std::string>(flag.name, assign, flag.help)
        ->type_name(flag.value_name)
        ->required(flag.required);
  }
}

/// A group is made by its first member, whose example it shows.
CLI::App& add_subcommand(CLI::App& app, const Help& help) {
  const std::map<std::string, std::string> group_summaries{{"bench", "Measure speed"}};
  const std::size_t space = help.name.find(' ');
  if (space == std::string::npos) return *app.add_subcommand(help.name, help.summary);
  const std::string group = help.name.substr(0, space);
  if (app.get_subcommands([&](const CLI::App* other) { return other->get_name() == group; }).empty()) {
    app.add_subcommand(group, group_summaries.at(group))->footer(example_section(help.example));
  }
  return *app.get_subcommand(group)->add_subcommand(help.name.substr(space + 1), help.summary);
}

/// "gradwire bench codec", as far as the command line got.
std::string words_parsed(const CLI::App& app) {
  const std::vector<CLI::App*> next = app.get_subcommands();
  return next.empty() ? app.get_name() : app.get_name() + " " + words_parsed(*next.front());
}

void add_command(CLI::App& app, Command& command, Request& request) {
  const Help help = command.help();
  CLI::App& subcommand = add_subcommand(app, help);
  subcommand.footer(example_section(help.example));
  Flags flags;
  command.declare(flags);
  subcommand.callback([&, timeout = flags.timeout_target(), before_mpi = flags.action_before_mpi()] {
    try {
      command.check_flags();
    } catch (const Error& error) {
      throw CLI::ValidationError(error.what());
    }
    request.command = &command;
    request.before_mpi = before_mpi;
    if (timeout != nullptr) request.timeout = Seconds(*timeout);
  });
  flags.toggle("--json", request.json, "Print one JSON document in place of the table");
  for (const Flag& flag : flags.all()) add_flag(subcommand, flag);
}

}  // namespace

Request parse_command_line(int argc, const char* const* argv,
                           std::span<const std::unique_ptr<Command>> commands) {
  Request request;
  CLI::App app("Averages gradients across ranks at about 1 bit an element.", "gradwire");
  app.set_version_flag("--version", "gradwire " + std::string(version()));
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  for (const auto& command : commands) add_command(app, *command, request);
  app.footer(example_section("mpirun -np 2 gradwire train"));
  try {
    app.parse(argc, argv);
    if (request.command == nullptr) throw CLI::RequiredError("A subcommand");
    return request;
  } catch (const CLI::Success& success) {
    std::ostringstream text;
    app.exit(success, text);
    return {.text = text.str()};
  } catch (const CLI::ParseError& error) {
    return {.error = std::string(error.what()) + "; see '" + words_parsed(app) + " --help'"};
  }
}

}  // namespace gradwire::cli
