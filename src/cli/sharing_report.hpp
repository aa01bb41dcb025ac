#pragma once

// The words and JSON keys that all commands use for a Sharer's work.

#include <string>

#include "cli/report.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire::cli {

using commands::summary_of;

/// "; also 1.25 MB inside the node", or nothing for 0.
[[nodiscard]] std::string in_node_remark(std::int64_t bytes);

/// Such as "--bits auto chose 4 bits, the most that ...", or nothing if the Sharer has chosen nothing.
[[nodiscard]] std::string choice_note(const Budget& budget);

/// Sets the JSON keys bits, which is 32 for dense, and bits_reason, which is null unless they were chosen.
void describe(const Budget& budget, Json& json);

/// For a resume that is not exact, from a checkpoint of so many ranks.
[[nodiscard]] std::string averaged_residuals_note(int ranks);

/// Sets the JSON keys of commands::fields_of.
void describe(const Route& route, Json& json);

}  // namespace gradwire::cli
