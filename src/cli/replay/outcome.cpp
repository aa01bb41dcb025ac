#include "cli/replay/outcome.hpp"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace gradwire::cli::replay {
namespace {

/// An exact result has no error, even where the true mean is zero.
double relative_error(const Step& step) {
  return step.error_squares == 0 ? 0 : std::sqrt(step.error_squares / step.mean_squares);
}

std::string format_error(const Step& step) {
  return std::isfinite(step.error_squares) ? fmt::format("{:#.4g}", relative_error(step)) : "not finite";
}

std::string format_exchange(const SharerOptions& options) {
  if (options.exchange == Exchange::dense) return "dense";
  return fmt::format("{}, {} bit{} an element", name_of(options.exchange), options.bits,
                     options.bits == 1 ? "" : "s");
}

std::string format_traffic(const Outcome& outcome) {
  std::string text = format_bytes(outcome.bytes_sent) + " a rank";
  if (outcome.bytes_sent > 0 && outcome.dense_bytes > 0) {
    text +=
        fmt::format("; float32 all-reduce sends {}, {:.3g} times as much", format_bytes(outcome.dense_bytes),
                    static_cast<double>(outcome.dense_bytes) / static_cast<double>(outcome.bytes_sent));
  }
  return text;
}

std::string format_guard(const Outcome& outcome, const SharerOptions& options) {
  if (!options.guard) return "off";
  if (outcome.guard_clips == 0) return "dropped nothing";
  return fmt::format("clipped {} time(s), and dropped a norm of {:.4g}", outcome.guard_clips,
                     outcome.dropped_norm);
}

}  // namespace

void fill_report(const Outcome& outcome, const Connection& connection, const SharerOptions& options,
                 Report& report) {
  Step finite;
  std::int64_t skipped_steps = 0;
  Json per_step = Json::array();
  std::vector<Row> rows;
  for (const Step& step : outcome.steps) {
    if (std::isfinite(step.error_squares)) {
      finite.error_squares += step.error_squares;
      finite.mean_squares += step.mean_squares;
    } else {
      ++skipped_steps;
    }
    per_step.push_back(
        {{"step", rows.size()}, {"error", relative_error(step)}, {"bytes_sent", step.bytes_sent}});
    rows.push_back({std::to_string(rows.size()), format_error(step), std::to_string(step.bytes_sent)});
  }
  // With every step skipped there is nothing to measure, which is not the same as no error.
  if (skipped_steps > 0 && skipped_steps == std::ssize(outcome.steps)) finite.error_squares = std::nan("");

  Json& json = report.json();
  connection.describe(json);
  json["exchange"] = name_of(options.exchange);
  json["bits"] = options.bits;
  json["guard"] = options.guard;
  json["steps"] = outcome.steps.size();
  json["elements"] = outcome.elements;
  json["error"] = relative_error(finite);
  json["skipped_steps"] = skipped_steps;
  json["bytes_sent"] = outcome.bytes_sent;
  json["dense_bytes"] = outcome.dense_bytes;
  json["residual_norm"] = outcome.residual_norm;
  json["guard_clips"] = outcome.guard_clips;
  json["dropped_norm"] = outcome.dropped_norm;
  json["per_step"] = std::move(per_step);

  report.add_table({"step", "relative error", "bytes sent"}, std::move(rows));
  report.add_facts({{"ran with", connection.summary()},
                    {"exchange", format_exchange(options)},
                    {"steps", fmt::format("{} of {} elements, {} skipped as not finite", outcome.steps.size(),
                                          outcome.elements, skipped_steps)},
                    {"relative error", format_error(finite)},
                    {"sent", format_traffic(outcome)},
                    {"residual norm", fmt::format("{:.4g}", outcome.residual_norm)},
                    {"guard", format_guard(outcome, options)}});
}

}  // namespace gradwire::cli::replay
