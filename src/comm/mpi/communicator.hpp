#pragma once

#include <mpi.h>

#include <memory>
#include <span>
#include <vector>

#include "gradwire/view.hpp"

namespace gradwire::comm {

/// Whether MPI is between MPI_Init and MPI_Finalize.
[[nodiscard]] bool mpi_is_running();

/// Throws unless the calling thread may use MPI now.
void require_mpi();

/// A private copy of an MPI communicator, whose calls have a deadline and throw their errors. After an error
/// MPI may still use the call's memory, so the caller must keep it for good.
class MpiCommunicator {
 public:
  /// Collective.
  MpiCommunicator(MPI_Comm original, Seconds timeout);
  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;
  ~MpiCommunicator();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// The views have size() equal parts, and fewer than 2^31 bytes.
  void all_gather(View data);
  void all_to_all(ConstView sent, View received);

  /// Parts of `bytes[r]` bytes lie end to end in `data`, which has fewer than 2^31.
  void all_gather_uneven(View data, std::span<const std::int64_t> bytes);

 private:
  /// Waits for the request that `call` has just started with `status`.
  void complete(const char* call, int status);
  [[nodiscard]] int part_bytes(ConstView data) const;

  Seconds timeout_;
  int rank_ = 0;
  int size_ = 0;
  std::shared_ptr<MPI_Comm> comm_;  ///< On the heap, because a copy that timed out may be written later.
  /// A count for each rank, then an offset for each. MPI reads them until the call has ended.
  std::shared_ptr<std::vector<int>> layout_;
  MPI_Request request_ = MPI_REQUEST_NULL;
};

}  // namespace gradwire::comm
