#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/bench/contender.hpp"
#include "cli/bench/gradients.hpp"
#include "cli/connection.hpp"
#include "cli/job.hpp"

namespace gradwire::cli::bench {

/// One row of `bench exchange`. Figures are for one call.
struct ExchangeRow {
  std::string exchange;
  std::int64_t elements = 0;
  Promise promise;
  std::optional<Route> route;  ///< Nothing for the library's all-reduce.
  Budget budget;
  std::int64_t calls = 0;  ///< Warm-up included.
  std::int64_t timed_calls = 0;
  double ms = 0;  ///< The median, least and most over timed calls, of the slowest rank's time.
  double min_ms = 0;
  double max_ms = 0;
  double encode_ms = 0;  ///< Medians over timed calls, of the mean over ranks.
  double transfer_ms = 0;
  double decode_ms = 0;
  std::int64_t bytes_sent = 0;  ///< By the rank that sends most.
  std::int64_t in_node_bytes = 0;
  std::int64_t total_bytes_sent = 0;  ///< Over all calls.
  double residual_ratio = 0;
  std::string fault;  ///< Empty if it is verified.
};

/// Collective. Warms up, times `timed_calls` or as many as suit their length, and verifies the last ones. All
/// ranks get the same row.
[[nodiscard]] ExchangeRow measure_exchange(Job& job, Machine& machine, const Gradients& gradients,
                                           Contender& contender, std::int64_t elements,
                                           std::optional<std::int64_t> timed_calls);

/// Fills in the JSON and the table, and marks the report as failed if a row is not verified.
void report_rows(const Connection& connection, const Machine& machine, const std::vector<ExchangeRow>& rows,
                 Report& report);

}  // namespace gradwire::cli::bench
