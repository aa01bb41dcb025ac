#pragma once

#include "gradwire/workspace.hpp"

namespace gradwire::test {

/// Fills a device_vector and reduces it, on the default stream, with all memory from the scope.
[[nodiscard]] int sum_with_thrust(Workspace::Scope& scope, int count, int value);

}  // namespace gradwire::test
