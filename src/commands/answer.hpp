#pragma once

// A command's result. The library must build without a JSON library, so the program and Python write the
// JSON.

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "gradwire/sharer.hpp"

namespace gradwire::commands {

struct EmptyList {};
using Value = std::variant<std::nullptr_t, bool, std::int64_t, double, std::string, EmptyList>;

struct Field {
  std::string pointer;  ///< Its place in the document, such as "/rows/0/bits". Lists are filled in order.
  Value value;
};
using Fields = std::vector<Field>;

using Row = std::vector<std::string>;

struct Answer {
  Fields fields;
  std::vector<Row> table;  ///< A heading and rows of figures, or nothing.
  std::vector<Row> facts;  ///< Rows of a label and a value, which follow the table.
};

/// Adds `more`, whose pointers count from `parent`.
void add_fields(Fields& fields, const std::string& parent, const Fields& more);

/// Null for an empty text.
[[nodiscard]] Value unless_empty(const std::string& text);

/// Adds the rows in aligned columns, after an empty line if there is text already.
void add_columns(std::string& text, const std::vector<Row>& rows, bool align_right);

/// "sharded", or "two-level (gather across nodes)".
[[nodiscard]] std::string summary_of(const Route& route);

/// Gives exchange, across_nodes, shaped and notice. Those that do not apply are null.
[[nodiscard]] Fields fields_of(const Route& route);

}  // namespace gradwire::commands
