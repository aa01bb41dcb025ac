#include "cli/report.hpp"

#include <algorithm>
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

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace gradwire::cli
