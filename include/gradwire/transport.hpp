#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/view.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

struct TransportOptions {
  Device device{};                    ///< Where this rank's data lies.
  Seconds timeout = default_timeout;  ///< The deadline of each wait for a peer.
};

/// How a transport's collectives get their work done.
enum class Progress : std::uint8_t {
  queued,      ///< They only queue it on the stream: NCCL.
  any_thread,  ///< They wait for the peers, on whichever thread calls.
  one_thread,  ///< They wait, and only MPI's main thread may call: MPI under less than MPI_THREAD_SERIALIZED.
};

/// Moves bytes between ranks. Every rank makes the same collective calls, in the same order and with sizes
/// that agree. One thread uses a transport at a time. After a timeout or a peer's failure every later call
/// throws.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// "mpi", "nccl" or "in-process".
  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const = 0;
  [[nodiscard]] virtual Device device() const = 0;
  /// The name of this rank's machine.
  [[nodiscard]] virtual std::string host() const = 0;
  [[nodiscard]] virtual Progress progress() const = 0;

  /// Local. Sets aside what the three collectives below need for views of up to `bytes`, so that they do not
  /// allocate. For all_to_all, that is all sent and all received views together.
  virtual void reserve(std::size_t bytes) = 0;

  /// Collective, in place, in stream order. `data` lies on device() and has ranks() equal parts. Part rank()
  /// is sent, and the other parts are received. NCCL only queues the work; the others may wait for it.
  virtual void all_gather(View data, Stream stream) = 0;

  /// Collective, in stream order. Sends `sent[r]` to rank r and fills `received[r]` from it; there is a view
  /// for each rank. The two ends agree on each size in bytes, which may be 0, and this rank's own entries are
  /// empty. Sent views may overlap each other, but no received one.
  virtual void all_to_all(std::span<const ConstView> sent, std::span<const View> received, Stream stream) = 0;

  /// Collective, in place, in stream order. Sums float32, float16 or bfloat16 `data` over ranks; all get the
  /// same bits.
  virtual void all_reduce(View data, Stream stream) = 0;

  /// Collective. Like all_gather, for host memory whatever device() is, and complete on return. For
  /// handshakes, sizes and reports; it may allocate if `data` is larger than any before.
  virtual void all_gather_host(View data) = 0;

  /// Local, without a wait. Throws what a collective from this thread on `stream` would throw before it sent
  /// anything: a failure so far, or that it cannot serve them.
  virtual void check(Stream stream) = 0;

  /// Local. Waits for `stream` while watching for failed peers, until the deadline.
  virtual void synchronize(Stream stream) = 0;
};

/// `ranks` connected transports, one for each thread of this process, all on options.device. There are at
/// most 65,536.
[[nodiscard]] std::vector<std::shared_ptr<Transport>> in_process_transports(int ranks,
                                                                            TransportOptions options = {});

}  // namespace gradwire

#pragma GCC visibility pop
