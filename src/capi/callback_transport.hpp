#pragma once

#include <atomic>
#include <vector>

#include "comm/checked_transport.hpp"
#include "gradwire/buffer.hpp"
#include "gradwire/gradwire.h"

namespace gradwire::capi {

/// A transport whose collectives are the caller's functions. gradwire.h has their contract.
class CallbackTransport final : public comm::CheckedTransport {
 public:
  CallbackTransport(const gradwire_collectives& calls, TransportOptions options);

  [[nodiscard]] std::string_view name() const override { return "callback"; }
  [[nodiscard]] Progress progress() const override {
    return calls_.queued != 0 ? Progress::queued : Progress::any_thread;
  }

  /// From any thread. No further callback begins. Waits up to a second for one that is running.
  void detach() noexcept;

 private:
  void do_reserve(std::size_t bytes) override;
  void do_all_gather(View data, Stream stream) override;
  void do_all_to_all(std::span<const ConstView> sent, std::span<const View> received, Stream stream) override;
  void do_all_reduce(View data, Stream stream) override;
  void do_all_gather_host(View data) override;
  void give_up(const Error& cause) override;

  template <class Function, class... Arguments>
  void call(const char* what, Function function, Arguments... arguments);
  /// An all_to_all of `sent(peer)` and `received(peer)`.
  template <class Sent, class Received>
  void exchange(Sent sent, Received received, Stream stream);
  void wait_unless_queued(Stream stream) const;
  [[nodiscard]] View scratch(std::int64_t floats);

  gradwire_collectives calls_;
  std::vector<gradwire_bytes> sent_;
  std::vector<gradwire_bytes> received_;
  Buffer scratch_;  ///< For all_reduce, if all_to_all stands in for it.
  Buffer staging_;  ///< GPU memory for all_gather_host, where all_to_all stands in.
  bool callback_has_failed_ = false;
  std::atomic<bool> detached_ = false;
  std::atomic<bool> calling_ = false;
};

}  // namespace gradwire::capi
