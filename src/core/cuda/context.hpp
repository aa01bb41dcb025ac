#pragma once

#include "gradwire/device.hpp"

struct CUctx_st;

// The driver's view of a thread's current GPU. The runtime cannot tell GPU 0 from none, nor go back to none.
// These calls create no context. Each needs an earlier runtime call that succeeded, which loads the driver.
namespace gradwire::gpu {

using Context = CUctx_st*;

/// Null if the thread has none.
[[nodiscard]] Context current_context() noexcept;
void set_context(Context context) noexcept;

}  // namespace gradwire::gpu
