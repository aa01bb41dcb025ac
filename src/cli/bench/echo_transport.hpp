#pragma once

#include "gradwire/error.hpp"
#include "gradwire/transport.hpp"

namespace gradwire::cli::bench {

/// Rank 0 of 2, whose peer always sends what it is sent. So a step does all of its work but the wire's.
class EchoTransport final : public Transport {
 public:
  explicit EchoTransport(Device device) : device_(device) {}

  [[nodiscard]] std::string_view name() const override { return "echo"; }
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int ranks() const override { return 2; }
  [[nodiscard]] Device device() const override { return device_; }
  [[nodiscard]] std::string host() const override { return "echo"; }
  [[nodiscard]] Progress progress() const override { return Progress::queued; }

  void reserve(std::size_t /*bytes*/) override {}
  void all_gather(View data, Stream stream) override {
    copy(data.slice(0, data.size / 2), data.slice(data.size / 2, data.size / 2), stream);
  }
  void all_gather_host(View data) override { all_gather(data, nullptr); }
  void all_to_all(std::span<const ConstView> /*sent*/, std::span<const View> /*received*/,
                  Stream /*stream*/) override {
    only_gathers();
  }
  void all_reduce(View /*data*/, Stream /*stream*/) override { only_gathers(); }
  void check(Stream /*stream*/) override {}
  void synchronize(Stream stream) override { gradwire::synchronize(device_, stream); }

 private:
  [[noreturn]] static void only_gathers() {
    throw Error(ErrorCode::invalid_argument, "an echo serves only the exchange gather");
  }

  Device device_;
};

}  // namespace gradwire::cli::bench
