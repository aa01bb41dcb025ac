#pragma once

#include <string>

#include "gradwire/error.hpp"

namespace gradwire::cli {

/// For a flag or file that the user must change.
[[noreturn]] inline void refuse(const std::string& why) { throw Error(ErrorCode::invalid_argument, why); }

}  // namespace gradwire::cli
