#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "gradwire/transport.hpp"

// The target gradwire::mpi defines this macro.
#ifdef GRADWIRE_WITH_MPI
#include "gradwire/mpi.hpp"
#endif

#pragma GCC visibility push(default)

// Without NCCL or a GPU, all but nccl_info throw ErrorCode::unavailable with the reason.
namespace gradwire {

/// Where the ranks of one new transport find each other. It holds the bytes of an ncclUniqueId.
struct NcclId {
  std::array<std::byte, 128> bytes{};
};

/// One rank makes the id, and the caller takes it to the others. It serves one transport.
[[nodiscard]] NcclId make_nccl_id();

/// Collective. A transport on options.device, which must be a GPU that no other rank uses. Its collectives in
/// stream order can be captured in a CUDA graph; destroy such a graph before the transport.
///
/// A thread of its own aborts a collective that fails or passes the timeout. The stream then drains with
/// garbage in the buffers, and the transport's next call throws: call synchronize before you keep a result.
[[nodiscard]] std::shared_ptr<Transport> nccl_transport(const NcclId& id, int rank, int ranks,
                                                        TransportOptions options);

struct NcclInfo {
  int version = 0;              ///< The loaded library's: 22809 for 2.28.9; 0 in a build without NCCL.
  std::string why_unavailable;  ///< Empty exactly when NCCL can be used.
};

/// Safe to call in any build, on any machine.
[[nodiscard]] NcclInfo nccl_info();

namespace detail {
/// Starts NCCL among the ranks of `peers`. Without a device, each rank uses its current one.
[[nodiscard]] std::shared_ptr<Transport> start_nccl(Transport& peers, std::optional<Device> device,
                                                    Seconds timeout);
}  // namespace detail

#ifdef GRADWIRE_WITH_MPI
/// Collective. A transport among the ranks of `comm`, which is used only during this call. If a rank cannot
/// use its GPU, or two ranks have the same one, all throw an error that names them.
[[nodiscard]] inline std::shared_ptr<Transport> nccl_transport(MPI_Comm comm, TransportOptions options) {
  const auto peers = mpi_transport(comm, {.timeout = options.timeout});
  return detail::start_nccl(*peers, options.device, options.timeout);
}

/// The same, on each rank's current CUDA device.
[[nodiscard]] inline std::shared_ptr<Transport> nccl_transport(MPI_Comm comm) {
  return detail::start_nccl(*mpi_transport(comm), std::nullopt, default_timeout);
}
#endif

}  // namespace gradwire

#pragma GCC visibility pop
