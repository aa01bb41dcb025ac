#pragma once

#include <algorithm>
#include <functional>

#include "share/nd4j/sizes.hpp"
#include "support/forwarding_transport.hpp"

namespace gradwire::test {

/// Counts what goes to peers.
class CountingTransport final : public ForwardingTransport {
 public:
  explicit CountingTransport(const std::shared_ptr<Transport>& inner)
      : ForwardingTransport(inner), sent_to(inner->ranks()), host_name(inner->host()) {}

  [[nodiscard]] std::string host() const override { return host_name; }
  void all_gather(View data, Stream stream) override {
    sent += static_cast<double>(data.bytes()) * (ranks() - 1) / ranks();
    ForwardingTransport::all_gather(data, stream);
  }
  void all_to_all(std::span<const ConstView> out, std::span<const View> in, Stream stream) override {
    for (int peer = 0; peer < ranks(); ++peer) {
      sent += static_cast<double>(out[peer].bytes());
      sent_to[peer] += static_cast<double>(out[peer].bytes());
    }
    ForwardingTransport::all_to_all(out, in, stream);
  }
  void all_reduce(View data, Stream stream) override {
    sent += 2 * static_cast<double>(data.bytes()) * (ranks() - 1) / ranks();
    ForwardingTransport::all_reduce(data, stream);
  }
  void all_gather_host(View data) override {
    sent += static_cast<double>(data.bytes()) * (ranks() - 1) / ranks();
    if (data.bytes() == ranks() * sizeof(Announcement)) {
      last_used = static_cast<const Announcement*>(data.data)[rank()].words;
    }
    ForwardingTransport::all_gather_host(data);
    if (damage_host_data) damage_host_data(data);
  }

  void reset() {
    sent = 0;
    std::ranges::fill(sent_to, 0);
  }

  double sent = 0;
  std::vector<double> sent_to;  ///< By all_to_all.
  std::string host_name;
  std::int64_t last_used = 0;  ///< The words that this rank last announced for an nd4j message.
  std::function<void(View)> damage_host_data;
};

}  // namespace gradwire::test
