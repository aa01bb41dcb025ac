#pragma once

#include <vector>

#include "cli/bench/exchange_rows.hpp"
#include "cli/connection.hpp"

namespace gradwire::cli::bench {

/// Fills in the JSON and the table, and marks the report as failed if a row is not verified.
void report_rows(const Connection& connection, const Machine& machine, const std::vector<ExchangeRow>& rows,
                 Report& report);

}  // namespace gradwire::cli::bench
