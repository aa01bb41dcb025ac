#pragma once

#include <mpi.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "gradwire/device.hpp"

namespace gradwire::comm {

/// Whether MPI is between MPI_Init and MPI_Finalize.
[[nodiscard]] bool mpi_is_running();

/// Throws unless the calling thread may use MPI now.
void require_mpi();

[[nodiscard]] bool any_thread_may_call_mpi();
[[nodiscard]] std::string mpi_host();

/// Throws an Error that names `call` unless `status` is success.
void check_mpi(int status, const char* call);

/// Like MPI_Testsome, but returns how many requests have ended, and sets MPI_ERROR in each of their statuses.
[[nodiscard]] int test_some(std::span<MPI_Request> requests, std::span<int> indices,
                            std::span<MPI_Status> statuses);

/// Whether a receive that ended with `status` and `error` met a message of another size than `bytes`.
[[nodiscard]] bool has_other_size(const MPI_Status& status, int error, std::int64_t bytes);

/// A private copy of an MPI communicator, on which calls return their errors.
class MpiCommunicator {
 public:
  /// Collective, with a deadline. The calling thread must be one that may use MPI.
  MpiCommunicator(MPI_Comm original, Seconds timeout);
  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;
  ~MpiCommunicator();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] MPI_Comm get() const { return *comm_; }

  /// Never frees the copy, so that no later communicator gets its stray messages.
  void abandon() { abandoned_ = true; }

 private:
  int rank_ = 0;
  int ranks_ = 0;
  std::shared_ptr<MPI_Comm> comm_;  ///< On the heap, because a copy that timed out may be written later.
  bool abandoned_ = false;
};

/// The name and the version, from the many lines that MPI_Get_library_version may give.
[[nodiscard]] std::string short_version(std::string_view description);

/// Why MPI cannot take addresses in GPU memory, or "" if it says that it can. MPI must be running.
[[nodiscard]] std::string why_not_cuda_aware();

}  // namespace gradwire::comm
