#pragma once

#include <cstdint>
#include <vector>

#include "cli/connection.hpp"
#include "cli/report.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli::replay {

struct Step {
  double error_squares = 0;  ///< Of the result minus the true mean. Not finite if either of them is not.
  double mean_squares = 0;   ///< Of the true mean.
  std::int64_t bytes_sent = 0;
};

struct Outcome {
  std::int64_t elements = 0;
  std::vector<Step> steps;
  std::int64_t bytes_sent = 0;  ///< By this rank, as is dense_bytes.
  std::int64_t dense_bytes = 0;
  std::int64_t guard_clips = 0;  ///< Over all ranks, as are the norms.
  double dropped_norm = 0;
  double residual_norm = 0;
};

void fill_report(const Outcome& outcome, const Connection& connection, const SharerOptions& options,
                 Report& report);

}  // namespace gradwire::cli::replay
