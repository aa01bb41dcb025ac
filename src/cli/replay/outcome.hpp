#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "cli/connection.hpp"
#include "cli/report.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli::replay {

/// The relative L2 error of values against true ones.
struct Deviation {
  double error_squares = 0;
  double true_squares = 0;

  void add(double error, double true_value) {
    error_squares += error * error;
    true_squares += true_value * true_value;
  }
  [[nodiscard]] bool finite() const { return std::isfinite(error_squares); }
  /// An exact result has no error, even where the true values are zero.
  [[nodiscard]] double relative() const {
    return error_squares == 0 ? 0 : std::sqrt(error_squares / true_squares);
  }
};

struct Step {
  Deviation result;
  Deviation running_sum;  ///< It covers the finite steps up to this one.
  std::int64_t bytes_sent = 0;
};

struct Outcome {
  std::int64_t elements = 0;
  Route route;  ///< At the end, as is the budget.
  Budget budget;
  std::optional<Resumed> resumed;
  std::vector<Step> steps;
  std::int64_t bytes_sent = 0;  ///< By this rank, as are the next two.
  std::int64_t in_node_bytes = 0;
  std::int64_t dense_bytes = 0;
  std::int64_t guard_clips = 0;  ///< Over all ranks, as are the norms.
  double dropped_norm = 0;
  double residual_norm = 0;
  std::optional<TensorHealth> health;  ///< This rank's, if the route is shaped.
};

void fill_report(const Outcome& outcome, const Connection& connection, const SharerOptions& options,
                 Report& report);

}  // namespace gradwire::cli::replay
