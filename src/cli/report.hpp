#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "commands/answer.hpp"

namespace gradwire::cli {

/// Keeps keys in order. Include <nlohmann/json.hpp> only where a report is filled in: it is slow to compile.
using Json = nlohmann::ordered_json;

using commands::Row;

/// A command's result, for programs and for people.
class Report {
 public:
  Report();
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;
  ~Report();

  /// The object that --json prints. inf and NaN become null, and bytes that are not UTF-8 become U+FFFD.
  [[nodiscard]] Json& json() { return *json_; }

  /// Adds rows of a label and a value to the readable form.
  void add_facts(const std::vector<Row>& rows);

  /// Adds columns of figures, aligned to the right, to the readable form.
  void add_table(Row heading, std::vector<Row> rows);

  /// Adds to both forms.
  void add(const commands::Answer& answer);

  /// The report is still printed. `why` follows as an error, and the exit status is 1.
  void set_failure(std::string why) { failure_ = std::move(why); }
  [[nodiscard]] const std::string& failure() const { return failure_; }

  [[nodiscard]] std::string render(bool as_json) const;

 private:
  std::unique_ptr<Json> json_;
  std::string text_;
  std::string failure_;
};

[[nodiscard]] Json text_or_null(const std::string& text);

void set_fields(Json& json, const commands::Fields& fields);

}  // namespace gradwire::cli
