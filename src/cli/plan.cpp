#include "commands/plan.hpp"

#include "cli/command.hpp"

namespace gradwire::cli {
namespace {

class Plan final : public Tool {
 public:
  [[nodiscard]] Help help() const override { return commands::Plan::help(); }

  void declare(Flags& flags) override {
    for (Flag& flag : plan_.flags()) flags.add(std::move(flag));
  }

  void check_flags() const override { static_cast<void>(plan_.setup()); }

  void run_alone(Report& report) override { report.add(plan_.answer()); }

 private:
  commands::Plan plan_;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<Plan>(); }

}  // namespace gradwire::cli
