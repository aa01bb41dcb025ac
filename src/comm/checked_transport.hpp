#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/error.hpp"
#include "gradwire/transport.hpp"

namespace gradwire::comm {

/// Throws unless the timeout is one that a clock can hold, and above zero.
void check_timeout(Seconds timeout);

[[nodiscard]] std::string this_host();

/// What all transports share. A bad argument is refused before anything is sent, and leaves the transport
/// usable. Any later error is final, because the ranks may no longer be at the same call.
class CheckedTransport : public Transport {
 public:
  [[nodiscard]] int rank() const final { return rank_; }
  [[nodiscard]] int ranks() const final { return ranks_; }
  [[nodiscard]] Device device() const final { return options_.device; }
  [[nodiscard]] std::string host() const final { return host_; }

  void reserve(std::size_t bytes) final;
  void all_gather(View data, Stream stream) final;
  void all_to_all(std::span<const ConstView> sent, std::span<const View> received, Stream stream) final;
  void all_reduce(View data, Stream stream) final;
  void all_gather_host(View data) final;
  void check(Stream stream) final;
  void synchronize(Stream stream) final;

 protected:
  CheckedTransport(int rank, int ranks, TransportOptions options, std::string host)
      : rank_(rank), ranks_(ranks), options_(options), host_(std::move(host)) {}

  [[nodiscard]] Seconds timeout() const { return options_.timeout; }
  /// One rank's part of `data`. Where the ranks do not divide the size, the last parts are short or empty.
  [[nodiscard]] View part_of(View data, int owner) const;

 private:
  /// Throws if this transport cannot serve the calling thread or the stream.
  virtual void check_caller(Stream /*stream*/) const {}
  /// Whether all_gather_host runs with the device current, as the other collectives do.
  [[nodiscard]] virtual bool gathers_host_on_device() const { return true; }

  virtual void do_reserve(std::size_t /*bytes*/) {}
  /// The collectives see checked views, and more than one rank. All but all_reduce see bytes.
  virtual void do_all_gather(View data, Stream stream) = 0;
  virtual void do_all_to_all(std::span<const ConstView> sent, std::span<const View> received,
                             Stream stream) = 0;
  virtual void do_all_reduce(View data, Stream stream) = 0;
  virtual void do_all_gather_host(View data) = 0;
  /// Throws a failure of queued work.
  virtual void do_check() {}
  virtual void do_synchronize(Stream stream);

  /// Called once, at the first final error, before it reaches the caller.
  virtual void give_up(const Error& cause) = 0;

  void check_usable() const;
  void check_parts(const char* call, View data) const;
  template <class Work>
  void attempt(Work work);
  template <class Work>
  void run_collective(Device current, Work work);
  void reserve_views();

  int rank_;
  int ranks_;
  TransportOptions options_;
  std::string host_;
  std::vector<ConstView> sent_bytes_;
  std::vector<View> received_bytes_;
  std::optional<std::string> failure_;
};

/// Throws unless in_process_transports makes that many.
void check_in_process_ranks(int ranks);

}  // namespace gradwire::comm
