#include "cli/sharing_report.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/units.hpp"

namespace gradwire::cli {

std::string in_node_remark(std::int64_t bytes) {
  return bytes == 0 ? "" : fmt::format("; also {} inside the node", format_bytes(bytes));
}

std::string choice_note(const Budget& budget) {
  return budget.reason.empty() ? "" : "--bits auto chose " + budget.reason;
}

void describe(const Budget& budget, Json& json) {
  json["bits"] = budget.bits == dense_bits ? 32.0 : budget.bits;
  json["bits_reason"] = text_or_null(budget.reason);
}

std::string averaged_residuals_note(int ranks) {
  return fmt::format(
      "the checkpoint's {} had another layout or other settings, so each rank got the mean of the residuals",
      counted(ranks, "rank"));
}

void describe(const Route& route, Json& json) { set_fields(json, commands::fields_of(route)); }

}  // namespace gradwire::cli
