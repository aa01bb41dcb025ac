#include "cli/flags.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "gradwire/error.hpp"

namespace gradwire::cli {
namespace {

template <class T>
std::string with_default(const std::string& help, const T& value) {
  const std::string text = fmt::format("{}", value);
  return text.empty() ? help : fmt::format("{} [default: {}]", help, text);
}

template <class Target, class T>
auto assign_in_range(Target& target, T low, T high, std::string_view kind) {
  return [&target, low, high, kind](const std::string& text) {
    T value{};
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data(), end, value);
    const bool in_range = value >= low && value <= high;
    if (parsed.ec != std::errc{} || parsed.ptr != end || !in_range) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("expected {} from {} to {}, found '{}'", kind, low, high, text));
    }
    target = value;
  };
}

/// "1.3B" as "1.3e9", which is then read without a rounding error.
std::string without_suffix(const std::string& text) {
  static constexpr std::array suffixes{std::pair{"kK", "e3"}, std::pair{"mM", "e6"}, std::pair{"bBgG", "e9"},
                                       std::pair{"tT", "e12"}};
  for (const auto& [letters, exponent] : suffixes) {
    if (!text.empty() && text.find_first_of(letters) == text.size() - 1) {
      return text.substr(0, text.size() - 1) + exponent;
    }
  }
  return text;
}

/// A number, or a power with an optional "+N" or "-N". NaN for anything else.
double evaluate(const std::string& text) {
  const char* at = text.data();
  const char* end = at + text.size();
  const auto number = [&] {
    double value = NAN;
    at = std::from_chars(at, end, value).ptr;
    return value;
  };
  const auto skip = [&](char sign) {
    if (at == end || *at != sign) return false;
    ++at;
    return true;
  };
  double value = number();
  if (skip('^')) {
    const double exponent = number();
    value = value >= 2 && exponent >= 0 ? std::pow(value, exponent) : NAN;
    if (skip('+')) {
      value += number();
    } else if (skip('-')) {
      value -= number();
    }
  }
  return at == end ? value : NAN;
}

auto assign_text(std::string& target) {
  return [&target](const std::string& text) {
    if (text.empty()) throw Error(ErrorCode::invalid_argument, "the value is empty");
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
  flags_.push_back({std::move(name), "N", with_default(help, target), false,
                    assign_in_range(target, low, high, "a whole number")});
}

void Flags::number(std::string name, double& target, double low, double high, const std::string& help) {
  flags_.push_back({std::move(name), "X", with_default(help, target), false,
                    assign_in_range(target, low, high, "a number")});
}

void Flags::integer(std::string name, std::optional<std::int64_t>& target, std::int64_t low,
                    std::int64_t high, std::string help) {
  flags_.push_back(
      {std::move(name), "N", std::move(help), false, assign_in_range(target, low, high, "a whole number")});
}

void Flags::number(std::string name, std::optional<double>& target, double low, double high,
                   std::string help) {
  flags_.push_back(
      {std::move(name), "X", std::move(help), false, assign_in_range(target, low, high, "a number")});
}

void Flags::count(std::string name, std::optional<std::int64_t>& target, std::int64_t high,
                  std::string help) {
  const auto assign = [&target, high](const std::string& text) {
    const double value = evaluate(without_suffix(text));
    if (!(value >= 1 && value <= static_cast<double>(high) && value == std::floor(value))) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("expected a whole number from 1 to {}, found '{}'", high, text));
    }
    target = static_cast<std::int64_t>(value);
  };
  flags_.push_back({std::move(name), "N", std::move(help), false, assign});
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

void Flags::sharer_options(SharerOptions& target) {
  static constexpr std::array exchanges{Exchange::automatic, Exchange::gather, Exchange::sharded,
                                        Exchange::two_level, Exchange::dense};
  std::vector<std::string> names(exchanges.size());
  std::ranges::transform(exchanges, names.begin(), [](Exchange exchange) { return name_of(exchange); });
  one_of("--exchange", names, name_of(target.exchange), "auto is whichever sends least",
         [&target](std::size_t index) { target.exchange = exchanges.at(index); });
  number("--bits", target.bits, min_bits, max_bits,
         fmt::format("Bits sent per element, {} to {}", min_bits, max_bits));
  toggle("--no-guard", target.guard, "Never clip a residual, however stale");
}

void Flags::timeout(double& seconds) {
  flags_.push_back({"--timeout", "SECONDS", with_default("How long a rank waits for its peers", seconds),
                    false, assign_in_range(seconds, 0.1, 1e6, "a number")});
  timeout_ = &seconds;
}

void Flags::one_of(std::string name, const std::vector<std::string>& choices, std::string_view initial,
                   const std::string& help, std::function<void(std::size_t)> select) {
  auto assign = [choices, select = std::move(select)](const std::string& text) {
    const auto found = std::ranges::find(choices, text);
    if (found == choices.end()) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("expected one of {}, found '{}'", fmt::join(choices, ", "), text));
    }
    select(static_cast<std::size_t>(found - choices.begin()));
  };
  flags_.push_back({std::move(name), fmt::format("{}", fmt::join(choices, "|")), with_default(help, initial),
                    false, std::move(assign)});
}

}  // namespace gradwire::cli
