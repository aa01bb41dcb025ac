#include "cli/report.hpp"

#include <nlohmann/json.hpp>
#include <utility>

namespace gradwire::cli {

Report::Report() : json_(std::make_unique<Json>(Json::object())) {}

Report::~Report() = default;

void Report::add_facts(const std::vector<Row>& rows) { commands::add_columns(text_, rows, false); }

void Report::add_table(Row heading, std::vector<Row> rows) {
  rows.insert(rows.begin(), std::move(heading));
  commands::add_columns(text_, rows, true);
}

void Report::add(const commands::Answer& answer) {
  set_fields(*json_, answer.fields);
  if (!answer.table.empty()) commands::add_columns(text_, answer.table, true);
  add_facts(answer.facts);
}

std::string Report::render(bool as_json) const {
  return as_json ? json_->dump(2, ' ', false, Json::error_handler_t::replace) + '\n' : text_;
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

void set_fields(Json& json, const commands::Fields& fields) {
  const auto to_json = []<class Value>(const Value& value) {
    if constexpr (std::is_same_v<Value, commands::EmptyList>) {
      return Json::array();
    } else {
      return Json(value);
    }
  };
  for (const auto& [pointer, value] : fields) json[Json::json_pointer(pointer)] = std::visit(to_json, value);
}

}  // namespace gradwire::cli
