#include "cli/flags.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <utility>

#include "cli/refuse.hpp"
#include "commands/units.hpp"

namespace gradwire::cli {
namespace {

template <class T>
std::string with_default(const std::string& help, const T& value) {
  const std::string text = fmt::format("{}", value);
  return text.empty() ? help : fmt::format("{} [default: {}]", help, text);
}

template <class Target, class T>
auto assign_in_range(Target& target, T low, T high) {
  return [&target, low, high](const std::string& text) {
    if constexpr (std::integral<T>) {
      target = commands::read_count_in(text, low, high);
    } else {
      target = commands::read_number_in(text, low, high);
    }
  };
}

auto assign_text(std::string& target) {
  return [&target](const std::string& text) {
    if (text.empty()) refuse("the value is empty");
    target = text;
  };
}

}  // namespace

void Flags::text(std::string name, std::string value_name, std::string& target, const std::string& help) {
  flags_.push_back(
      {std::move(name), std::move(value_name), with_default(help, target), false, assign_text(target)});
}

void Flags::required_text(std::string name, std::string value_name, std::string& target, std::string help) {
  flags_.push_back({std::move(name), std::move(value_name), std::move(help), true, assign_text(target)});
}

void Flags::integer(std::string name, std::int64_t& target, std::int64_t low, std::int64_t high,
                    const std::string& help) {
  flags_.push_back(
      {std::move(name), "N", with_default(help, target), false, assign_in_range(target, low, high)});
}

void Flags::number(std::string name, double& target, double low, double high, const std::string& help) {
  flags_.push_back(
      {std::move(name), "X", with_default(help, target), false, assign_in_range(target, low, high)});
}

void Flags::integer(std::string name, std::optional<std::int64_t>& target, std::int64_t low,
                    std::int64_t high, std::string help) {
  flags_.push_back({std::move(name), "N", std::move(help), false, assign_in_range(target, low, high)});
}

void Flags::number(std::string name, std::optional<double>& target, double low, double high,
                   std::string help) {
  flags_.push_back({std::move(name), "X", std::move(help), false, assign_in_range(target, low, high)});
}

void Flags::choice(std::string name, std::string& target, const std::vector<std::string>& choices,
                   const std::string& help) {
  one_of(std::move(name), choices, target, help,
         [&target, choices](std::size_t index) { target = choices[index]; });
}

void Flags::toggle(std::string name, bool& target, std::string help) {
  flags_.push_back({std::move(name), "", std::move(help), false,
                    [&target, value = !target](const std::string&) { target = value; }});
}

void Flags::on_or_off(const std::string& name, bool& target, std::string on_help, std::string off_help) {
  (target ? on_help : off_help) += " [default]";
  flags_.push_back(
      {"--" + name, "", std::move(on_help), false, [&target](const std::string&) { target = true; }});
  flags_.push_back(
      {"--no-" + name, "", std::move(off_help), false, [&target](const std::string&) { target = false; }});
}

void Flags::bits(double& target) {
  auto assign = [&target](const std::string& text) {
    if (text == "auto" || text == "dense") {
      target = text == "auto" ? auto_bits : dense_bits;
    } else {
      target = commands::read_number_in(text, min_bits, max_bits);
    }
  };
  const std::string help = fmt::format(
      "Bits sent per element: {} to {}, dense, or auto for the most that cost no time", min_bits, max_bits);
  flags_.push_back({"--bits", "X", with_default(help, target), false, std::move(assign)});
}

void Flags::sharer_options(SharerOptions& target) {
  static constexpr std::array exchanges{Exchange::automatic, Exchange::gather, Exchange::sharded,
                                        Exchange::two_level, Exchange::dense};
  std::vector<std::string> names(exchanges.size());
  std::ranges::transform(exchanges, names.begin(), [](Exchange exchange) { return name_of(exchange); });
  one_of("--exchange", names, name_of(target.exchange), "auto is whichever sends least",
         [&target](std::size_t index) { target.exchange = exchanges.at(index); });
  bits(target.bits);
  number("--least-bits", target.least_bits, min_bits, max_bits, "The least that --bits auto may take");
  on_or_off("guard", target.guard, "Clip a residual that a spike has left far too large",
            "Never clip a residual");
  on_or_off("shaping", target.shaping, "Shape the rounding to each tensor's rows, columns and directions",
            "Round all elements of a tensor alike");
  on_or_off("rebalance", target.rebalance, "Move bits to the tensors that have a use for them",
            "Give all tensors the same bits");
}

void Flags::timeout(double& seconds) {
  flags_.push_back({"--timeout", "SECONDS", with_default("How long a rank waits for its peers", seconds),
                    false, assign_in_range(seconds, 0.1, 1e6)});
  timeout_ = &seconds;
}

void Flags::one_of(std::string name, const std::vector<std::string>& choices, std::string_view initial,
                   const std::string& help, std::function<void(std::size_t)> select) {
  auto assign = [choices, select = std::move(select)](const std::string& text) {
    select(commands::read_choice(text, choices));
  };
  flags_.push_back({std::move(name), fmt::format("{}", fmt::join(choices, "|")), with_default(help, initial),
                    false, std::move(assign)});
}

}  // namespace gradwire::cli
