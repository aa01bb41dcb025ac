#pragma once

#include <algorithm>
#include <functional>

#include "gradwire/transport.hpp"
#include "share/nd4j/sizes.hpp"

namespace gradwire::test {

/// Passes calls on, and counts what goes to peers.
class CountingTransport final : public Transport {
 public:
  explicit CountingTransport(std::shared_ptr<Transport> inner)
      : sent_to(inner->size()), host_name(inner->host()), inner_(std::move(inner)) {}
  [[nodiscard]] std::string_view name() const override { return inner_->name(); }
  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  [[nodiscard]] Device device() const override { return inner_->device(); }
  [[nodiscard]] std::string host() const override { return host_name; }
  [[nodiscard]] Progress progress() const override { return inner_->progress(); }
  void reserve(std::size_t bytes) override { inner_->reserve(bytes); }
  void check(Stream stream) override { inner_->check(stream); }
  void synchronize(Stream stream) override { inner_->synchronize(stream); }
  void all_gather(View data, Stream stream) override {
    sent += static_cast<double>(data.bytes()) * (size() - 1) / size();
    inner_->all_gather(data, stream);
  }
  void all_to_all(std::span<const ConstView> out, std::span<const View> in, Stream stream) override {
    for (int peer = 0; peer < size(); ++peer) {
      sent += static_cast<double>(out[peer].bytes());
      sent_to[peer] += static_cast<double>(out[peer].bytes());
    }
    inner_->all_to_all(out, in, stream);
  }
  void all_reduce(View data, Stream stream) override {
    sent += 2 * static_cast<double>(data.bytes()) * (size() - 1) / size();
    inner_->all_reduce(data, stream);
  }
  void all_gather_host(View data) override {
    sent += static_cast<double>(data.bytes()) * (size() - 1) / size();
    if (data.bytes() == size() * sizeof(Announcement)) {
      last_used = static_cast<const Announcement*>(data.data)[rank()].words;
    }
    inner_->all_gather_host(data);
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

 private:
  std::shared_ptr<Transport> inner_;
};

}  // namespace gradwire::test
