#pragma once

// Quantities as people type and read them.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gradwire::commands {

/// From 4096, 1e8, 124M, 1.3B, 2^27 or 2^31+5. Nothing unless the text names a whole number exactly.
[[nodiscard]] std::optional<std::int64_t> read_count(const std::string& text);

// These throw an Error that says what was expected. Both bounds are allowed.
[[nodiscard]] std::int64_t read_count_in(const std::string& text, std::int64_t low, std::int64_t high);
[[nodiscard]] double read_number_in(const std::string& text, double low, double high);
[[nodiscard]] std::size_t read_choice(const std::string& text, const std::vector<std::string>& choices);

/// Bits a second, from 10gbit, 2.5G, 400Gbps, 100 Mbit/s or 1e9. launch/cluster reads the same forms.
[[nodiscard]] double read_rate(std::string_view flag, const std::string& text);

/// The fewest digits that read back as the same number. Only very large and small ones get an exponent.
[[nodiscard]] std::string format_number(double value);

/// "1.50".
[[nodiscard]] std::string format_hundredths(double value);

/// "512 B" or "1.25 MB", in powers of 1000.
[[nodiscard]] std::string format_bytes(std::int64_t bytes);

/// "1 rank" or "0.5 bits".
[[nodiscard]] std::string counted(double amount, std::string_view noun);

}  // namespace gradwire::commands
