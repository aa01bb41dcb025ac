#pragma once

#include "gradwire/buffer.hpp"

// Kernels that hold up a stream. Only for a GPU.
namespace gradwire::test {

/// Keeps `stream` busy until the host sets the pinned int32 `gate` above zero, or for `longest`.
void stall(View gate, Seconds longest, Stream stream);

}  // namespace gradwire::test
