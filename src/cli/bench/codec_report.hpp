#pragma once

#include <vector>

#include "cli/bench/measurement.hpp"
#include "cli/report.hpp"

namespace gradwire::cli::bench {

/// Fills in the JSON and the table, and marks the report as failed if a row is not verified.
void report_rows(const Machine& machine, const std::vector<Measurement>& rows, Report& report);

}  // namespace gradwire::cli::bench
