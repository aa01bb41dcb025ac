#pragma once

#include <nccl.h>

#include <chrono>
#include <future>
#include <mutex>
#include <optional>

#include "comm/nccl/counter.hpp"
#include "comm/nccl/watchdog.hpp"
#include "core/cuda/context.hpp"
#include "gradwire/error.hpp"
#include "gradwire/nccl.hpp"

namespace gradwire::comm {

/// Owns a nonblocking NCCL communicator. Its calls have a deadline, and throw NCCL's errors. A watchdog
/// aborts it when queued work fails or is overdue, wherever the caller is, and the next call throws the
/// cause.
class NcclCommunicator {
 public:
  /// Collective.
  NcclCommunicator(const NcclId& id, int rank, int ranks, TransportOptions options);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator() { close(); }

  /// The work is on the stream when these return.
  void all_gather(View data, Stream stream);
  void all_to_all(std::span<const ConstView> sent, std::span<const View> received, Stream stream);
  void all_reduce(View data, Stream stream);

  /// Throws what has gone wrong so far.
  void raise_failure();

  /// Waits for `stream`, or for a peer to fail.
  void synchronize(Stream stream);

  /// Has the queued work end, without waiting for that. Its results are garbage. The first cause stands.
  void abort(const Error& cause) noexcept;

  /// Lets queued work finish, or aborts it at the deadline. False if work may be left on the GPU, for which
  /// freeing memory would wait. Only destruction may follow.
  bool close() noexcept;

 private:
  /// Runs `work` as the only thread inside NCCL, unless the communicator has been aborted.
  template <class Work>
  auto inside_nccl(Work work);
  template <class Enqueue>
  void launch(const char* call, bool has_work, Stream stream, Enqueue enqueue);
  /// Polls `done`, with a deadline that starts again whenever a collective ends.
  template <class Done>
  [[nodiscard]] bool wait_until(Done done) const;

  /// Throws what has gone wrong so far. False while NCCL is still preparing the last call.
  bool is_ready(const char* call);
  /// Waits until the last call has taken effect.
  void complete(const char* call);
  void inspect(bool overdue) noexcept;
  [[nodiscard]] bool has_ended() const;
  /// Needs the lock. Gives up the communicator to `end`.
  void release(ncclResult_t (*end)(ncclComm_t), Seconds patience) noexcept;
  [[noreturn]] void time_out(const std::string& what) const;

  int rank_;
  int ranks_;
  TransportOptions options_;
  CollectiveCounter counter_;
  gpu::Context context_ = nullptr;
  /// Guards the members down to the watchdog. Even ncclCommGetAsyncError changes the communicator.
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  std::optional<Error> failure_;
  std::future<ncclResult_t> released_;
  std::chrono::time_point<std::chrono::steady_clock, Seconds> release_deadline_;
  std::optional<Watchdog> watchdog_;
  bool closed_ = false;
};

}  // namespace gradwire::comm
