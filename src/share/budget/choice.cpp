#include "share/budget/choice.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "core/fail.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::budget {
namespace {

/// A prediction only rules budgets out, so it is taken at this share of its value.
constexpr double optimism = 0.7;
/// A link has changed once its times are this many times longer or shorter.
constexpr double link_change = 1.5;

using Field = double StepTiming::*;

std::vector<double> sorted(std::span<const StepTiming> steps, Field field) {
  std::vector<double> values;
  for (const StepTiming& step : steps) values.push_back(step.*field);
  std::ranges::sort(values);
  return values;
}

double median(std::span<const StepTiming> steps, Field field) {
  return sorted(steps, field)[(steps.size() - 1) / 2];
}

/// The codec's seconds that ran beside the caller's work, from which they took the device.
double hidden_codec(const Trial& trial) {
  const double codec = median(trial.steps, &StepTiming::codec);
  const double busy = codec + median(trial.steps, &StepTiming::link);
  return busy > 0 ? codec * std::max(1 - (median(trial.steps, &StepTiming::exposed) / busy), 0.0) : 0;
}

/// The seconds that each trial adds to a step. The caller's own work may vary from step to step, so it counts
/// as slowed only by as much as its quickest step exceeds the slowest of another trial.
std::vector<double> costs_of(std::span<const Trial> trials) {
  double undisturbed = INFINITY;
  for (const Trial& trial : trials) {
    undisturbed =
        std::min(undisturbed, sorted(trial.steps, &StepTiming::overlap).back() - hidden_codec(trial));
  }
  std::vector<double> costs;
  for (const Trial& trial : trials) {
    const double slowed = sorted(trial.steps, &StepTiming::overlap).front() - undisturbed;
    costs.push_back(median(trial.steps, &StepTiming::exposed) + std::max(hidden_codec(trial), slowed));
  }
  return costs;
}

std::string figure(double value) {
  return value >= 100 ? concat(std::llround(value)) : concat(std::setprecision(3), value);
}

std::string milliseconds(double seconds) { return figure(1e3 * seconds) + " ms"; }

bool has_changed(double before, double now) {
  return now > link_change * before || before > link_change * now;
}

}  // namespace

std::string name_of_bits(double bits) {
  return bits == dense_bits ? "dense" : concat(bits, bits == 1 ? " bit" : " bits");
}

Verdict decide(std::span<const Candidate> candidates, std::span<const Trial> trials, double seconds_per_byte,
               double slack) {
  const std::vector<double> costs = costs_of(trials);
  double period = INFINITY;
  double overlap = 0;
  for (const Trial& trial : trials) {
    period = std::min(period, median(trial.steps, &StepTiming::period));
    overlap = std::max(overlap, median(trial.steps, &StepTiming::overlap));
  }
  const double least = std::ranges::min(costs);
  const double allowed = least + (slack * period);
  double chosen = 0;
  for (std::size_t index = 0; index < trials.size(); ++index) {
    if (costs[index] <= allowed) chosen = std::max(chosen, trials[index].bits);
  }

  const auto trial_of = [&](const Candidate& one) {
    return std::ranges::find(trials, one.bits, &Trial::bits);
  };
  const auto least_cost = [&](const Candidate& one) {
    const double codec = one.bits == dense_bits ? 0 : median(trials.front().steps, &StepTiming::codec);
    const double link = std::max((optimism * one.bytes * seconds_per_byte) - overlap, 0.0);
    return link + (one.bits > trials.front().bits ? optimism * codec : codec);
  };
  for (auto higher = candidates.rbegin(); higher != candidates.rend() && higher->bits > chosen; ++higher) {
    if (trial_of(*higher) == trials.end() && least_cost(*higher) <= allowed) return {higher->bits};
  }
  const Candidate& lowest = candidates.front();
  if (trial_of(lowest) == trials.end() && least_cost(lowest) + (slack * period) < least) return {lowest.bits};

  std::string times;
  for (const Candidate& one : candidates) {
    const auto trial = trial_of(one);
    if (trial == trials.end() && one.bits != dense_bits) continue;
    times += concat(times.empty() ? "" : ", ", name_of_bits(one.bits), " ",
                    trial == trials.end() ? "over " + milliseconds(least_cost(one))
                                          : milliseconds(costs[trial - trials.begin()]));
  }
  const std::string link =
      seconds_per_byte > 0 ? concat("; the link carries ", figure(8e-9 / seconds_per_byte), " Gbit/s") : "";
  return {chosen, concat(name_of_bits(chosen), ", the most that costs no time. In a step of ",
                         milliseconds(period), ", averaging costs: ", times, link)};
}

Chooser::Chooser(double least_bits, bool allows_dense, double slack) : ladder_{least_bits}, slack_(slack) {
  for (const double bits : {0.0625, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0}) {
    if (bits > least_bits) ladder_.push_back(bits);
  }
  if (allows_dense) ladder_.push_back(dense_bits);
  start(0);
}

bool Chooser::allows(double bits) const { return std::ranges::count(ladder_, bits) > 0; }

void Chooser::start(double seconds_per_byte) {
  trials_.clear();
  verdict_ = {std::max(ladder_.front(), 1.0)};
  link_ = {seconds_per_byte};
}

void Chooser::keep(double bits, Link link, const std::string& why) {
  verdict_ = {bits, concat(name_of_bits(bits), ", ", why)};
  link_ = link;
}

void Chooser::observe(std::vector<StepTiming> steps, const Gauges& gauges) {
  if (measuring()) {
    conclude_trial(std::move(steps), gauges);
  } else {
    watch(steps, gauges);
  }
}

void Chooser::conclude_trial(std::vector<StepTiming> steps, const Gauges& gauges) {
  if (link_.seconds_per_byte == 0) link_.seconds_per_byte = gauges.seconds_per_byte();
  trials_.push_back({bits(), std::move(steps)});
  candidates_.clear();
  for (const double rung : ladder_) candidates_.push_back({rung, gauges.bytes_at(rung)});
  decide_again();
}

bool Chooser::give_up() {
  const auto is_given_up = [given_up = bits()](const auto& one) { return one.bits == given_up; };
  if (std::ranges::all_of(trials_, is_given_up)) return false;
  std::erase(ladder_, bits());
  std::erase_if(candidates_, is_given_up);
  std::erase_if(trials_, is_given_up);
  decide_again();
  return true;
}

void Chooser::decide_again() {
  verdict_ = decide(candidates_, trials_, link_.seconds_per_byte, slack_);
  if (measuring()) return;
  link_.step_seconds = median(std::ranges::find(trials_, bits(), &Trial::bits)->steps, &StepTiming::link);
}

void Chooser::watch(std::span<const StepTiming> steps, const Gauges& gauges) {
  const double seconds = median(steps, &StepTiming::link);
  const bool differs = has_changed(link_.step_seconds, seconds);
  const bool lasts = differs && doubts_;
  doubts_ = differs && !lasts;
  if (!lasts) return;
  // The steps also wait for peers and for the device, so the link itself has the last word.
  link_.step_seconds = seconds;
  if (const double now = gauges.seconds_per_byte(); has_changed(link_.seconds_per_byte, now)) start(now);
}

}  // namespace gradwire::budget
