#pragma once

#include <nccl.h>

#include "gradwire/nccl.hpp"

namespace gradwire::comm {

/// Owns a nonblocking NCCL communicator. Its calls have a deadline, and throw NCCL's errors.
class NcclCommunicator {
 public:
  /// Collective.
  NcclCommunicator(const NcclId& id, int rank, int size, TransportOptions options);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  /// Lets queued work finish, or aborts it at the deadline.
  ~NcclCommunicator();

  /// The work is on the stream when these return.
  void all_gather(View data, Stream stream);
  void all_to_all(std::span<const ConstView> sent, std::span<const View> received, Stream stream);
  void all_reduce(View data, Stream stream);

  /// Waits for `stream`, or for a peer to fail.
  void synchronize(Stream stream) const;

  /// Ends the queued work, whose results are then garbage. Only destruction may follow.
  void abort() noexcept;

 private:
  /// Throws what has gone wrong so far. False while NCCL is still preparing the last call.
  bool is_ready(const char* call) const;
  /// Waits until the call that returned `status` has taken effect.
  void complete(const char* call, ncclResult_t status) const;

  int rank_;
  int size_;
  TransportOptions options_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace gradwire::comm
