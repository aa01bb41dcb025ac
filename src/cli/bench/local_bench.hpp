#pragma once

#include <string>
#include <vector>

#include "cli/bench/machine.hpp"
#include "cli/command.hpp"

namespace gradwire::cli::bench {

/// A benchmark of one device, which --device chooses. Under mpirun only rank 0 measures.
class LocalBench : public Command {
 public:
  void declare(Flags& flags) override;

  /// Sets the JSON keys device and device_name, and calls measure.
  void run(Job& job, Report& report) final;

 private:
  virtual void measure(const Job& job, Machine& machine, Report& report) = 0;

  std::string device_ = "auto";
};

/// Sets the JSON key threads, and shows the device, `facts`, and the threads of a CPU.
void report_machine(const Machine& machine, std::vector<Row> facts, Report& report);

/// Makes the report a failure, unless `wrong` is 0.
void report_wrong_rows(std::int64_t wrong, std::size_t rows, Report& report);

}  // namespace gradwire::cli::bench
