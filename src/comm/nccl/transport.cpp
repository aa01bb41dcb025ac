#include <utility>
#include <vector>

#include "comm/checked_transport.hpp"
#include "comm/leak.hpp"
#include "comm/nccl/communicator.hpp"
#include "comm/nccl/gpu.hpp"
#include "comm/nccl/staging.hpp"
#include "core/cuda/runtime.hpp"
#include "core/fail.hpp"

namespace gradwire {
namespace comm {
namespace {

class NcclTransport final : public CheckedTransport {
 public:
  NcclTransport(const NcclId& id, int rank, int ranks, TransportOptions options, std::string host)
      : CheckedTransport(rank, ranks, options, std::move(host)),
        part_limit_(largest_part(ranks)),
        own_stream_(options.device),
        on_host_(Buffer::pinned(options.device, DType::uint8, ranks * part_limit_)),
        on_gpu_(Buffer::zeros(options.device, DType::uint8, ranks * part_limit_)),
        comm_(id, rank, ranks, options) {}
  ~NcclTransport() override {
    if (comm_.close()) return;
    keep_until_exit(std::move(on_host_));
    keep_until_exit(std::move(on_gpu_));
  }

  [[nodiscard]] std::string_view name() const override { return "nccl"; }
  [[nodiscard]] Progress progress() const override { return Progress::queued; }

  /// NCCL connects peers at the first use of each algorithm, and picks the algorithm by size.
  void warm_up() {
    for (const std::int64_t part : {std::int64_t{4}, part_limit_}) {
      const View bytes = on_gpu_.view().slice(0, ranks() * part);
      all_gather(bytes, own_stream_.get());
      all_reduce({bytes.data, bytes.size / 4, DType::float32, device()}, own_stream_.get());
    }
    greet_all_peers();
    synchronize(own_stream_.get());
  }

 private:
  /// The first send between two ranks connects all the channels that later ones can use.
  void greet_all_peers() {
    std::vector<ConstView> sent(static_cast<std::size_t>(ranks()));
    std::vector<View> received(sent.size());
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer == rank()) continue;
      sent[peer] = on_gpu_.view().slice(rank(), 1);
      received[peer] = on_gpu_.view().slice(peer, 1);
    }
    all_to_all(sent, received, own_stream_.get());
  }

  void check_caller(Stream stream) const override {
    if (stream == cudaStreamPerThread) {
      fail(ErrorCode::invalid_argument,
           "NCCL launches from its own thread, so it cannot use cudaStreamPerThread");
    }
  }

  void do_all_gather(View data, Stream stream) override { comm_.all_gather(data, stream); }

  void do_all_to_all(std::span<const ConstView> sent, std::span<const View> received,
                     Stream stream) override {
    comm_.all_to_all(sent, received, stream);
  }

  void do_all_reduce(View data, Stream stream) override { comm_.all_reduce(data, stream); }

  /// Through buffers of a fixed size, one of them pinned: freeing GPU memory or copying to pageable memory
  /// would wait for a missing peer without a deadline.
  void do_all_gather_host(View data) override {
    Stream stream = own_stream_.get();
    gather_in_pieces(*this, data, on_host_.view(), part_limit_, stream, [&](View piece) {
      const View mirror = on_gpu_.view().slice(0, piece.size);
      const std::int64_t part = piece.size / ranks();
      copy(piece.slice(rank() * part, part), mirror.slice(rank() * part, part), stream);
      comm_.all_gather(mirror, stream);
      copy(mirror, piece, stream);
      comm_.synchronize(stream);
    });
  }

  void do_check() override { comm_.raise_failure(); }
  void do_synchronize(Stream stream) override { comm_.synchronize(stream); }

  void give_up(const Error& cause) override { comm_.abort(cause); }

  std::int64_t part_limit_;
  OwnedStream own_stream_;
  Buffer on_host_;
  Buffer on_gpu_;
  NcclCommunicator comm_;
};

}  // namespace
}  // namespace comm

std::shared_ptr<Transport> comm::connect_nccl(const NcclId& id, int rank, int ranks, TransportOptions options,
                                              const std::string& host) {
  require_nccl(options.device);
  check_timeout(options.timeout);
  if (rank < 0 || rank >= ranks)
    fail(ErrorCode::invalid_argument, "there is no rank ", rank, " among ", ranks);
  if (id.bytes == NcclId{}.bytes) {
    fail(ErrorCode::invalid_argument, "the NCCL id is empty; all ranks need the one from make_nccl_id");
  }
  auto transport = std::make_shared<NcclTransport>(id, rank, ranks, options, host);
  transport->warm_up();
  return transport;
}

}  // namespace gradwire
