#pragma once

#include <string>
#include <string_view>

namespace gradwire::comm {

/// The name and the version, from the many lines that MPI_Get_library_version may give.
[[nodiscard]] std::string short_version(std::string_view description);

/// Why MPI cannot take addresses in GPU memory, or "" if it says that it can. MPI must be running.
[[nodiscard]] std::string why_not_cuda_aware();

}  // namespace gradwire::comm
