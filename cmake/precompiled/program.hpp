// Precompiled for the subcommands.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "standard.hpp"
