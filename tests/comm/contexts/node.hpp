#pragma once

#include <atomic>
#include <map>
#include <string>

// A stand-in for CUDA on a node with several GPUs. It makes contexts when CUDA 12 and later do: when a thread
// chooses a GPU, and on GPU 0 when a thread that has chosen none makes a call that needs one. Memory is the
// host's, copies happen at once, and kernels do nothing.
namespace gradwire::test::node {

inline constexpr int gpus = 4;
inline constexpr int none = -1;

/// For each GPU, the name of the first call.
using Calls = std::map<int, std::string>;

/// Forgets all contexts and work, and the calling thread's GPU.
void reset();

/// The GPUs that have a context.
[[nodiscard]] Calls contexts();

/// The GPUs that were current in a call that needs a context.
[[nodiscard]] Calls work();

/// Notes such a call, for the stand-ins of other libraries.
void note_work(const char* call);

/// While it is set, no stream is idle.
inline std::atomic<bool> is_stuck = false;

/// The calling thread's GPU, or `none`.
[[nodiscard]] int current();

/// Allocations, streams and events that have not been freed.
[[nodiscard]] int resources();

}  // namespace gradwire::test::node
