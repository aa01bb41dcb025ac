#include "cli/replay/outcome.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include "cli/sharing_report.hpp"
#include "cli/units.hpp"

namespace gradwire::cli::replay {
namespace {

std::string format_error(const Deviation& deviation) {
  return deviation.finite() ? fmt::format("{:#.4g}", deviation.relative()) : "not finite";
}

std::string format_exchange(const Route& route, const Budget& budget) {
  if (route.exchange == Exchange::dense) return "dense";
  return fmt::format("{}, {} an element", summary_of(route), counted(budget.bits, "bit"));
}

std::string format_traffic(const Outcome& outcome) {
  std::string text = format_bytes(outcome.bytes_sent) + " a rank";
  if (outcome.bytes_sent > 0 && outcome.dense_bytes > 0) {
    text +=
        fmt::format("; float32 all-reduce sends {}, {:.3g} times as much", format_bytes(outcome.dense_bytes),
                    static_cast<double>(outcome.dense_bytes) / static_cast<double>(outcome.bytes_sent));
  }
  return text + in_node_remark(outcome.in_node_bytes);
}

std::string format_guard(const Outcome& outcome, const SharerOptions& options) {
  if (!options.guard) return "off";
  if (outcome.guard_clips == 0) return "dropped nothing";
  return fmt::format("clipped {} time(s), and dropped a norm of {:.4g}", outcome.guard_clips,
                     outcome.dropped_norm);
}

std::string format_health(const std::optional<TensorHealth>& health) {
  if (!health) return "not measured, since the rounding is not shaped";
  return fmt::format(
      "gradient norm {:.4g}, {:.3g} times its energy in the worst rows, residual of {:.3g} steps",
      health->gradient_norm, health->worst_rows, health->residual_steps);
}

}  // namespace

void fill_report(const Outcome& outcome, const Connection& connection, const SharerOptions& options,
                 Report& report) {
  Deviation results;
  Deviation sum;
  std::int64_t skipped_steps = 0;
  Json per_step = Json::array();
  std::vector<Row> rows;
  for (const Step& step : outcome.steps) {
    if (step.result.finite()) {
      results.error_squares += step.result.error_squares;
      results.true_squares += step.result.true_squares;
      sum = step.running_sum;
    } else {
      ++skipped_steps;
    }
    per_step.push_back({{"step", rows.size()},
                        {"error", step.result.relative()},
                        {"sum_error", step.running_sum.relative()},
                        {"bytes_sent", step.bytes_sent}});
    rows.push_back({std::to_string(rows.size()), format_error(step.result), format_error(step.running_sum),
                    std::to_string(step.bytes_sent)});
  }
  // With every step skipped there is nothing to measure, which is not the same as no error.
  if (skipped_steps > 0 && skipped_steps == std::ssize(outcome.steps))
    results = sum = outcome.steps.back().result;

  Json& json = report.json();
  connection.describe(json);
  describe(outcome.route, json);
  describe(outcome.budget, json);
  json["guard"] = options.guard;
  json["rollback"] = options.rollback;
  json["resumed"] = nullptr;
  if (const auto& resumed = outcome.resumed)
    json["resumed"] = {{"ranks", resumed->ranks}, {"exact", resumed->exact}};
  json["steps"] = outcome.steps.size();
  json["elements"] = outcome.elements;
  json["error"] = results.relative();
  json["sum_error"] = sum.relative();
  json["skipped_steps"] = skipped_steps;
  json["bytes_sent"] = outcome.bytes_sent;
  json["in_node_bytes"] = outcome.in_node_bytes;
  json["dense_bytes"] = outcome.dense_bytes;
  json["residual_norm"] = outcome.residual_norm;
  json["guard_clips"] = outcome.guard_clips;
  json["dropped_norm"] = outcome.dropped_norm;
  json["health"] = nullptr;
  if (const auto& health = outcome.health) {
    json["health"] = {{"gradient_norm", health->gradient_norm},
                      {"worst_rows", health->worst_rows},
                      {"residual_steps", health->residual_steps}};
  }
  json["per_step"] = std::move(per_step);

  report.add_table({"step", "error of the step", "error of the sum", "bytes sent"}, std::move(rows));
  report.add_facts({{"ran with", connection.summary()},
                    {"exchange", format_exchange(outcome.route, outcome.budget)},
                    {"steps", fmt::format("{} of {} elements, {} skipped as not finite", outcome.steps.size(),
                                          outcome.elements, skipped_steps)},
                    {"relative error", fmt::format("{} in a step, {} in the sum of the steps",
                                                   format_error(results), format_error(sum))},
                    {"sent", format_traffic(outcome)},
                    {"residual norm", fmt::format("{:.4g}", outcome.residual_norm)},
                    {"health of rank 0", format_health(outcome.health)},
                    {"guard", format_guard(outcome, options)}});
}

}  // namespace gradwire::cli::replay
