#pragma once

#include "commands/answer.hpp"
#include "commands/command.hpp"
#include "commands/plan_model.hpp"

namespace gradwire::commands {

/// Predicts the step time of each exchange and budget. Its flags say for which job.
class Plan {
 public:
  [[nodiscard]] static Help help();

  /// They set this object, which must outlive them.
  [[nodiscard]] std::vector<Flag> flags();

  /// Throws if a required flag was not given, or a rate cannot be read.
  [[nodiscard]] Setup setup() const;

  [[nodiscard]] Answer answer() const;

 private:
  std::optional<std::int64_t> parameters_;
  std::optional<std::int64_t> ranks_;
  std::optional<std::string> link_;
  std::optional<double> step_ms_;
  std::int64_t ranks_per_node_ = 1;
  std::optional<std::string> node_link_;
  double latency_us_ = 50;
  double overlap_ = 0.65;
  bool cuda_ = true;
  std::optional<double> codec_ms_;
  std::optional<double> bits_;
  bool shaping_ = SharerOptions{}.shaping;
};

}  // namespace gradwire::commands
