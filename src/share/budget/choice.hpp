#pragma once

// How auto_bits chooses. It is arithmetic on measurements that all ranks have alike, so they choose alike.

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace gradwire::budget {

/// The seconds of one step, as the device saw them.
struct StepTiming {
  double period = 0;   ///< From the end of the step before to its own.
  double overlap = 0;  ///< From its first gradients to its last, while the caller computes.
  double exposed = 0;  ///< From then until the results are there.
  double codec = 0;    ///< In encoding and decoding.
  double link = 0;     ///< In collectives.
};

struct Trial {
  double bits = 0;
  std::vector<StepTiming> steps;
};

struct Candidate {
  double bits = 0;
  double bytes = 0;  ///< What a rank sends in a step.
};

struct Verdict {
  double bits = 0;
  std::string reason;  ///< If it is empty, `bits` is only the next to try.
};

/// Takes the most bits whose cost is within `slack` times a step's period of the least. The candidates are in
/// ascending order. One is tried only if the link's speed leaves it a chance. There is at least one trial.
[[nodiscard]] Verdict decide(std::span<const Candidate> candidates, std::span<const Trial> trials,
                             double seconds_per_byte, double slack);

/// "4 bits", "1 bit" or "dense".
[[nodiscard]] std::string name_of_bits(double bits);

/// Tries budgets until `decide` has a verdict. From then on it watches the link, and starts again if that has
/// changed for good.
class Chooser {
 public:
  /// What the link was like when the choice was made.
  struct Link {
    double seconds_per_byte = 0;
    double step_seconds = 0;
  };

  /// What the Chooser may ask for when it observes.
  struct Gauges {
    std::function<double(double bits)> bytes_at;
    std::function<double()> seconds_per_byte;
  };

  Chooser(double least_bits, bool allows_dense, double slack);

  [[nodiscard]] double bits() const { return verdict_.bits; }
  [[nodiscard]] bool measuring() const { return verdict_.reason.empty(); }
  [[nodiscard]] const std::string& reason() const { return verdict_.reason; }
  [[nodiscard]] Link link() const { return link_; }
  /// Whether the link looked different last time, so that the next look should come soon.
  [[nodiscard]] bool doubts() const { return doubts_; }
  [[nodiscard]] bool allows(double bits) const;

  /// Takes some recent steps at bits().
  void observe(std::vector<StepTiming> steps, const Gauges& gauges);
  /// Gives up bits() for good, and decides again. It is false, and does nothing, if no other has been tried.
  [[nodiscard]] bool give_up();
  /// Ends the trials with a choice that was made elsewhere.
  void keep(double bits, Link link, const std::string& why);

 private:
  void start(double seconds_per_byte);
  void conclude_trial(std::vector<StepTiming> steps, const Gauges& gauges);
  void decide_again();
  void watch(std::span<const StepTiming> steps, const Gauges& gauges);

  std::vector<double> ladder_;
  double slack_;
  std::vector<Candidate> candidates_;  ///< The ladder, as of the last trial.
  std::vector<Trial> trials_;
  Verdict verdict_;
  Link link_;
  bool doubts_ = false;
};

}  // namespace gradwire::budget
