#pragma once

#include <memory>
#include <utility>

#include "gradwire/transport.hpp"

namespace gradwire::test {

/// Passes every call on. A test overrides those that it watches or spoils.
class ForwardingTransport : public Transport {
 public:
  explicit ForwardingTransport(std::shared_ptr<Transport> inner) : inner_(std::move(inner)) {}

  [[nodiscard]] std::string_view name() const override { return inner_->name(); }
  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int ranks() const override { return inner_->ranks(); }
  [[nodiscard]] Device device() const override { return inner_->device(); }
  [[nodiscard]] std::string host() const override { return inner_->host(); }
  [[nodiscard]] Progress progress() const override { return inner_->progress(); }
  void reserve(std::size_t bytes) override { inner_->reserve(bytes); }
  void check(Stream stream) override { inner_->check(stream); }
  void synchronize(Stream stream) override { inner_->synchronize(stream); }
  void all_gather(View data, Stream stream) override { inner_->all_gather(data, stream); }
  void all_reduce(View data, Stream stream) override { inner_->all_reduce(data, stream); }
  void all_to_all(std::span<const ConstView> sent, std::span<const View> received, Stream stream) override {
    inner_->all_to_all(sent, received, stream);
  }
  void all_gather_host(View data) override { inner_->all_gather_host(data); }

 private:
  std::shared_ptr<Transport> inner_;
};

}  // namespace gradwire::test
