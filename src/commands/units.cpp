#include "commands/units.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

#include "core/fail.hpp"

namespace gradwire::commands {
namespace {

constexpr auto invalid = ErrorCode::invalid_argument;

template <class... Format>
std::string digits_of(double value, Format... format) {
  std::array<char, 320> text{};  // The largest double has 309 digits.
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value, format...).ptr};
}

/// "1.3B" as "1.3e9", which is then read without a rounding error.
std::string without_suffix(const std::string& text) {
  static constexpr std::array suffixes{std::pair{"kK", "e3"}, std::pair{"mM", "e6"}, std::pair{"bBgG", "e9"},
                                       std::pair{"tT", "e12"}};
  for (const auto& [letters, exponent] : suffixes) {
    if (text.size() > 1 && text.find_first_of(letters) == text.size() - 1) {
      return text.substr(0, text.find_last_not_of(' ', text.size() - 2) + 1) + exponent;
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

}  // namespace

std::optional<std::int64_t> read_count(const std::string& text) {
  std::int64_t digits = 0;
  const char* end = text.data() + text.size();
  if (const auto [stop, error] = std::from_chars(text.data(), end, digits);
      stop == end && error == std::errc{}) {
    return digits;
  }
  const double value = evaluate(without_suffix(text));
  if (std::abs(value) < 0x1p53 && value == std::floor(value)) return static_cast<std::int64_t>(value);
  return std::nullopt;
}

std::int64_t read_count_in(const std::string& text, std::int64_t low, std::int64_t high) {
  const std::optional<std::int64_t> count = read_count(text);
  if (count && *count >= low && *count <= high) return *count;
  fail(invalid, "expected a whole number from ", low, " to ", high, ", found '", text, "'");
}

double read_number_in(const std::string& text, double low, double high) {
  double value = NAN;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr == end && value >= low && value <= high) return value;
  fail(invalid, "expected a number from ", format_number(low), " to ", format_number(high), ", found '", text,
       "'");
}

std::size_t read_choice(const std::string& text, const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, text);
  if (found != choices.end()) return static_cast<std::size_t>(found - choices.begin());
  std::string list;
  for (const std::string& choice : choices) list += (list.empty() ? "" : ", ") + choice;
  fail(invalid, "expected one of ", list, ", found '", text, "'");
}

double read_rate(std::string_view flag, const std::string& text) {
  double rate = 0;
  const char* end = text.data() + text.size();
  const std::string written(std::from_chars(text.data(), end, rate).ptr, end);
  std::string unit = written.substr(written.starts_with(' ') ? 1 : 0);
  std::ranges::transform(unit, unit.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const std::size_t per_second = unit.ends_with("ps") || unit.ends_with("/s") ? 2 : 0;
  unit = unit.substr(0, unit.size() - per_second);
  if (written.substr(0, written.size() - per_second).ends_with('B') ||
      unit.find("byte") != std::string::npos) {
    fail(invalid, flag, " is in bits a second, and '", text, "' reads as bytes; write it like 10gbit");
  }
  // A small number alone has most likely lost its unit.
  const double least = unit.empty() ? 1e6 : 1e3;
  for (const char* prefix : {"", "k", "m", "g", "t"}) {
    for (const char* bit : {"", "b", "bit", "bits", "be"}) {
      if (unit == std::string(prefix) + bit && rate >= least && rate <= 1e15) return rate;
    }
    rate *= 1000;
  }
  fail(invalid, flag, " takes a rate from 1kbit to 1000tbit, such as 100mbit, 2.5G or 1e9, not '", text, "'");
}

std::string format_number(double value) {
  const bool is_plain = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
  return digits_of(value, is_plain ? std::chars_format::fixed : std::chars_format::scientific);
}

std::string format_hundredths(double value) { return digits_of(value, std::chars_format::fixed, 2); }

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1000) return concat(bytes, " B");
  static constexpr std::array units{"kB", "MB", "GB", "TB", "PB", "EB"};
  double amount = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; amount >= 999.5; ++unit) amount /= 1000;
  return concat(digits_of(amount, std::chars_format::general, 3), " ", units.at(unit));
}

std::string counted(double amount, std::string_view noun) {
  return concat(format_number(amount), " ", noun, amount == 1 ? "" : "s");
}

}  // namespace gradwire::commands
