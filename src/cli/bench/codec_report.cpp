#include "cli/bench/codec_rows.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/bench/local_bench.hpp"

namespace gradwire::cli::bench {
namespace {

/// Counts the bytes that the row's floor moves: an encoder also reads and writes a float32 residual.
double gb_per_s(const Measurement& row) {
  const std::size_t bytes = size_of(row.dtype) + (row.op == "encode" ? 2 * sizeof(float) : 0);
  return static_cast<double>(bytes) * static_cast<double>(row.elements) / row.ms / 1e6;
}

/// What is not known is NaN, and so null.
Contents contents_of(const Measurement& row) { return row.contents.get().value_or(Contents{NAN, NAN, NAN}); }

Json json_of(const Measurement& row) {
  const Contents contents = contents_of(row);
  return {{"codec", row.codec},
          {"op", row.op},
          {"elements", row.elements},
          {"bits", row.budget.value_or(contents.used_bits)},
          {"messages", row.messages},
          {"ms", row.ms},
          {"floor_ms", row.floor_ms},
          {"verified", row.verified()},
          {"data", row.data},
          {"dtype", name_of(row.dtype)},
          {"layout", row.layout},
          {"ratio", row.ms / row.floor_ms},
          {"gb_per_s", gb_per_s(row)},
          {"used_bits", contents.used_bits},
          {"entropy_bits", contents.entropy_bits},
          {"density", contents.sent},
          {"slot_fill", contents.slot_fill.value_or(NAN)},
          {"deferred", contents.deferred.value_or(NAN)}};
}

std::string figure(std::optional<double> value, int decimals, double factor = 1) {
  return value && std::isfinite(*value) ? fmt::format("{:.{}f}", *value * factor, decimals) : "-";
}

Row cells_of(const Measurement& row) {
  const Contents contents = contents_of(row);
  return {std::to_string(row.elements),
          row.data,
          row.layout == "flat" ? row.codec : row.codec + " " + row.layout,
          row.op == "encode" ? row.op : fmt::format("{} {}", row.op, row.messages),
          std::string(name_of(row.dtype)),
          row.budget ? fmt::format("{}", *row.budget) : "-",
          figure(row.ms, 3),
          figure(gb_per_s(row), 1),
          figure(row.floor_ms, 3),
          figure(row.ms / row.floor_ms, 2),
          figure(contents.used_bits, 3),
          figure(contents.entropy_bits, 3),
          figure(contents.used_bits / contents.entropy_bits, 2),
          figure(contents.sent, 1, 100),
          figure(contents.slot_fill, 0, 100),
          figure(contents.deferred, 1, 100),
          row.verified() ? "yes" : "NO"};
}

}  // namespace

void report_rows(const Machine& machine, const std::vector<Measurement>& rows, Report& report) {
  report_machine(machine, {}, report);
  std::vector<Row> table;
  for (const Measurement& row : rows) {
    report.json()["rows"].push_back(json_of(row));
    table.push_back(cells_of(row));
  }
  report.add_table({"elements", "data", "codec", "op", "type", "budget", "ms", "GB/s", "floor", "x floor",
                    "bits", "entropy", "x entropy", "% sent", "% fill", "% deferred", "verified"},
                   std::move(table));
  report_wrong_rows(std::ranges::count(rows, false, &Measurement::verified), rows.size(), report);
}

}  // namespace gradwire::cli::bench
