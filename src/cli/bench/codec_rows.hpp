#pragma once

#include <vector>

#include "cli/bench/buckets.hpp"
#include "cli/bench/gradients.hpp"
#include "cli/bench/measurement.hpp"
#include "cli/report.hpp"

namespace gradwire::cli::bench {

/// The most messages that a row decodes.
inline constexpr int ranks = 8;

/// A budget, and the element types to measure it with.
struct Budget {
  double bits = 1;
  std::vector<DType> dtypes{DType::float32};
};

/// Appends the native codec's encode, and its decodes of 2 and of 8 messages, for each budget and type.
void measure_native(Machine& machine, const Gradients& gradients, const Layout& layout,
                    const std::vector<Budget>& budgets, std::vector<Measurement>& rows);

/// Appends encode and decode of 8 in both of ND4J's formats, and the machine's baselines, at 1% hits.
void measure_nd4j(Machine& machine, const Gradients& gradients, std::int64_t elements,
                  std::vector<Measurement>& rows);

/// Fills in the JSON and the table, and marks the report as failed if a row is not verified.
void report_rows(const Machine& machine, const std::vector<Measurement>& rows, Report& report);

}  // namespace gradwire::cli::bench
