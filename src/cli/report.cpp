#include "cli/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

namespace gradwire::cli {

Report::Report() : json_(std::make_unique<Json>(Json::object())) {}

Report::~Report() = default;

void Report::add_facts(const std::vector<Row>& rows) { add_columns(rows, false); }

void Report::add_table(Row heading, std::vector<Row> rows) {
  rows.insert(rows.begin(), std::move(heading));
  add_columns(rows, true);
}

void Report::add_columns(const std::vector<Row>& rows, bool align_right) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  if (!text_.empty()) text_ += '\n';
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line += align_right ? padding + row[i] : row[i] + padding;
      line += "  ";
    }
    text_ += line.erase(line.find_last_not_of(' ') + 1) + '\n';
  }
}

std::string Report::render(bool as_json) const {
  return as_json ? json_->dump(2, ' ', false, Json::error_handler_t::replace) + '\n' : text_;
}

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  static constexpr std::array units{"kB", "MB", "GB", "TB", "PB", "EB"};
  double amount = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; amount >= 999.5; ++unit) amount /= 1000;
  return fmt::format("{:.3g} {}", amount, units.at(unit));
}

}  // namespace gradwire::cli
