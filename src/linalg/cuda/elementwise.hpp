#pragma once

#include "linalg/backend.hpp"

// The routines on Thrust. They queue work on the current device.
namespace gradwire::linalg::detail {

void launch(const ApplyCall& call, Stream stream);
void launch(const SumColumnsCall& call, Stream stream);

}  // namespace gradwire::linalg::detail
