#include "cli/bench/exchange_rows.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include "cli/sharing_report.hpp"
#include "cli/units.hpp"

namespace gradwire::cli::bench {
namespace {

/// Figures that need more than the row. What is not known is NaN, and so null.
struct Rates {
  double algorithm_gb_per_s = 0;
  double bus_gb_per_s = 0;
  double speedup = NAN;
};

/// As in nccl-tests: the gradient's bytes over the time, and the rate at which a float32 ring would have to
/// drive each link to be as fast.
Rates rates_of(const ExchangeRow& row, const std::vector<ExchangeRow>& rows, int ranks) {
  const double rate = static_cast<double>(row.elements * size_of(row.promise.dtype)) / row.ms / 1e6;
  Rates rates{rate, rate * (row.promise.scattered ? 1 : 2) * (ranks - 1) / ranks};
  const auto baseline = std::ranges::find_if(rows, [&](const ExchangeRow& other) {
    return !other.route && other.elements == row.elements && other.promise.dtype == DType::float32;
  });
  if (baseline != rows.end()) rates.speedup = baseline->ms / row.ms;
  return rates;
}

Json json_of(const ExchangeRow& row, const Rates& rates) {
  const auto of_sharer = [&](double value) { return row.route ? value : NAN; };
  Json json{{"exchange", row.exchange},
            {"elements", row.elements},
            {"ms", row.ms},
            {"bytes_sent", row.bytes_sent},
            {"verified", row.fault.empty()},
            {"across_nodes", nullptr},
            {"notice", nullptr},
            {"dtype", name_of(row.promise.dtype)},
            {"bits", row.promise.bits},
            {"bits_reason", text_or_null(row.budget.reason)},
            {"in_node_bytes", row.in_node_bytes},
            {"total_calls", row.calls},
            {"calls", row.timed_calls},
            {"min_ms", row.min_ms},
            {"max_ms", row.max_ms},
            {"encode_ms", of_sharer(row.encode_ms)},
            {"exchange_ms", of_sharer(row.transfer_ms)},
            {"decode_ms", of_sharer(row.decode_ms)},
            {"algorithm_gb_per_s", rates.algorithm_gb_per_s},
            {"bus_gb_per_s", rates.bus_gb_per_s},
            {"speedup", rates.speedup},
            {"residual_ratio", row.residual_ratio}};
  if (row.route) describe(*row.route, json);
  return json;
}

Row cells_of(const ExchangeRow& row, const Rates& rates) {
  const auto phase = [&](double ms) { return row.route ? fmt::format("{:.3f}", ms) : "-"; };
  return {std::to_string(row.elements),
          row.exchange,
          fmt::format("{}", row.promise.bits),
          format_bytes(row.bytes_sent),
          fmt::format("{:.3f}", row.ms),
          phase(row.encode_ms),
          phase(row.transfer_ms),
          phase(row.decode_ms),
          fmt::format("{:.2f}", rates.algorithm_gb_per_s),
          fmt::format("{:.2f}", rates.bus_gb_per_s),
          std::isfinite(rates.speedup) ? fmt::format("{:.2f}", rates.speedup) : "-",
          row.fault.empty() ? "yes" : "NO"};
}

}  // namespace

void report_rows(const Connection& connection, const Machine& machine, const std::vector<ExchangeRow>& rows,
                 Report& report) {
  Json& json = report.json();
  connection.describe(json);
  json["device_name"] = machine.name();
  std::vector<Row> table;
  std::int64_t total_bytes = 0;
  for (const ExchangeRow& row : rows) {
    const Rates rates = rates_of(row, rows, connection.transport->ranks());
    json["rows"].push_back(json_of(row, rates));
    table.push_back(cells_of(row, rates));
    total_bytes += row.total_bytes_sent;
  }
  json["total_bytes_sent"] = total_bytes;
  report.add_facts({{"job", connection.summary()}, {"device", machine.name()}});
  report.add_table({"elements", "exchange", "bits", "sent", "ms", "encode", "exchange", "decode", "alg GB/s",
                    "bus GB/s", "speed-up", "verified"},
                   std::move(table));
  const auto is_wrong = [](const ExchangeRow& row) { return !row.fault.empty(); };
  if (const auto first = std::ranges::find_if(rows, is_wrong); first != rows.end()) {
    report.set_failure(fmt::format("{} of {} rows gave a wrong result; in {} of {} elements, {}",
                                   std::ranges::count_if(rows, is_wrong), rows.size(), first->exchange,
                                   first->elements, first->fault));
  }
}

}  // namespace gradwire::cli::bench
