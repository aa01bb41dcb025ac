#include "cli/sharing_report.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/units.hpp"

namespace gradwire::cli {

std::string summary_of(const Route& route) {
  if (route.exchange != Exchange::two_level) return std::string(name_of(route.exchange));
  return fmt::format("{} ({} across nodes)", name_of(route.exchange), name_of(route.across_nodes));
}

std::string in_node_remark(std::int64_t bytes) {
  return bytes == 0 ? "" : fmt::format("; also {} inside the node", format_bytes(bytes));
}

std::string averaged_residuals_note(int ranks) {
  return fmt::format(
      "the checkpoint's {} had another layout or other settings, so each rank got the mean of the residuals",
      counted(ranks, "rank"));
}

void describe(const Route& route, Json& json) {
  json["exchange"] = name_of(route.exchange);
  json["across_nodes"] = route.exchange == Exchange::two_level ? Json(name_of(route.across_nodes)) : Json();
  json["shaped"] = route.shaped;
  json["notice"] = text_or_null(route.notice);
}

}  // namespace gradwire::cli
