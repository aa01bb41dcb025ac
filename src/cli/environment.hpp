#pragma once

#include <cstdlib>
#include <string>

namespace gradwire::cli {

// NOLINTBEGIN(concurrency-mt-unsafe): only the main thread changes the environment, and only at start-up.

/// Empty if the variable is not set.
[[nodiscard]] inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// Sets a variable unless the user has.
inline void default_environment(const char* name, const std::string& value) {
  setenv(name, value.c_str(), 0);
}

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace gradwire::cli
