#include "commands/answer.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace gradwire::commands {

void add_fields(Fields& fields, const std::string& parent, const Fields& more) {
  for (const Field& field : more) fields.push_back({parent + field.pointer, field.value});
}

Value unless_empty(const std::string& text) { return text.empty() ? Value() : Value(text); }

void add_columns(std::string& text, const std::vector<Row>& rows, bool align_right) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  if (!text.empty()) text += '\n';
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line += align_right ? padding + row[i] : row[i] + padding;
      line += "  ";
    }
    text += line.erase(line.find_last_not_of(' ') + 1) + '\n';
  }
}

std::string summary_of(const Route& route) {
  if (route.exchange != Exchange::two_level) return std::string(name_of(route.exchange));
  return concat(name_of(route.exchange), " (", name_of(route.across_nodes), " across nodes)");
}

Fields fields_of(const Route& route) {
  const std::string across(route.exchange == Exchange::two_level ? name_of(route.across_nodes) : "");
  return {{"/exchange", std::string(name_of(route.exchange))},
          {"/across_nodes", unless_empty(across)},
          {"/shaped", route.shaped},
          {"/notice", unless_empty(route.notice)}};
}

}  // namespace gradwire::commands
