#include <utility>

#include "comm/add.hpp"
#include "comm/checked_transport.hpp"
#include "comm/in_process/rendezvous.hpp"
#include "core/fail.hpp"

namespace gradwire {
namespace comm {
namespace {

/// Ranks read and write each other's data directly. Each drains its stream before it shows its data, and
/// again before it lets go of the others'.
class InProcessTransport final : public CheckedTransport {
 public:
  InProcessTransport(int rank, int ranks, TransportOptions options, std::shared_ptr<Rendezvous> rendezvous)
      : CheckedTransport(rank, ranks, options, this_host()),
        rendezvous_(std::move(rendezvous)),
        farewell_(concat("the transport of rank ", rank, " was destroyed")) {}
  ~InProcessTransport() override { rendezvous_->cancel(farewell_); }

  [[nodiscard]] std::string_view name() const override { return "in-process"; }
  [[nodiscard]] Progress progress() const override { return Progress::any_thread; }

 private:
  void do_all_gather(View data, Stream stream) override { gather("all_gather", data, device(), stream); }
  void do_all_gather_host(View data) override { gather("all_gather_host", data, Device::cpu(), nullptr); }

  void gather(std::string_view call, View data, Device where, Stream stream) {
    together({call, data}, where, stream, [&] {
      for (int peer = 0; peer < ranks(); ++peer) {
        if (peer == rank()) continue;
        copy(part_of(rendezvous_->data_of(peer), peer), part_of(data, peer), stream);
      }
    });
  }

  void do_all_to_all(std::span<const ConstView> sent, std::span<const View> received,
                     Stream stream) override {
    together({.name = "all_to_all", .sent = sent, .received = received}, device(), stream, [&] {
      for (int peer = 0; peer < ranks(); ++peer)
        copy(rendezvous_->sent(peer, rank()), received[peer], stream);
    });
  }

  /// Each rank sums one stretch into rank 0's data, in rank order, and hands it out from there.
  void do_all_reduce(View data, Stream stream) override {
    const auto stretch_of = [&](int peer) { return part_of(rendezvous_->data_of(peer), rank()); };
    together({"all_reduce", data}, device(), stream, [&] {
      for (int peer = 1; peer < ranks(); ++peer) add(stretch_of(peer), stretch_of(0), stream);
      for (int peer = 1; peer < ranks(); ++peer) copy(stretch_of(0), stretch_of(peer), stream);
    });
  }

  template <class Work>
  void together(const Rendezvous::Call& call, Device where, Stream stream, Work work) {
    gradwire::synchronize(where, stream, timeout());
    rendezvous_->attend(rank(), call, [&] {
      work();
      gradwire::synchronize(where, stream, timeout());
    });
  }

  void give_up(const Error& cause) override {
    rendezvous_->cancel(concat("rank ", rank(), ": ", cause.what()));
  }

  std::shared_ptr<Rendezvous> rendezvous_;
  std::string farewell_;
};

}  // namespace

void check_in_process_ranks(int ranks) {
  constexpr int most = 65'536;  // Each rank needs a thread.
  if (ranks < 1) fail(ErrorCode::invalid_argument, "a transport needs at least 1 rank, not ", ranks);
  if (ranks > most) {
    fail(ErrorCode::invalid_argument, "in-process transports have at most ", most, " ranks, not ", ranks);
  }
}

}  // namespace comm

std::vector<std::shared_ptr<Transport>> in_process_transports(int ranks, TransportOptions options) {
  comm::check_in_process_ranks(ranks);
  comm::check_timeout(options.timeout);
  require_available(options.device);
  const auto rendezvous = std::make_shared<comm::Rendezvous>(ranks, options.timeout);
  std::vector<std::shared_ptr<Transport>> transports;
  transports.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    transports.push_back(std::make_shared<comm::InProcessTransport>(rank, ranks, options, rendezvous));
  }
  return transports;
}

}  // namespace gradwire
