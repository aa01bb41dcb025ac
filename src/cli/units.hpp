#pragma once

// The program reads and writes quantities as the library's own commands do.

#include "commands/units.hpp"

namespace gradwire::cli {

using commands::counted;
using commands::format_bytes;

}  // namespace gradwire::cli
