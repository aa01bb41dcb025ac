#include "comm/mpi/transport.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "comm/add.hpp"
#include "comm/agreement.hpp"
#include "comm/checked_transport.hpp"
#include "comm/leak.hpp"
#include "comm/mpi/chunked_exchange.hpp"
#include "comm/mpi/communicator.hpp"
#include "comm/mpi/leftovers.hpp"
#include "core/divide.hpp"
#include "core/fail.hpp"

namespace gradwire {
namespace comm {
namespace {

/// Open MPI sends up to 64 KiB over TCP at once. For more it waits for an answer, which queues behind the
/// data of the other direction, so that the directions take turns and the link runs at half its rate.
constexpr std::int64_t host_piece_bytes = 63 << 10;

/// MPI pays for a copy or a registration with each piece in GPU memory, so those are large.
constexpr std::int64_t gpu_piece_bytes = 1 << 20;

/// The room for the terms of all_reduce, from all ranks together.
constexpr std::int64_t pieces_per_round = 64;

/// Every collective is made of messages between pairs of ranks, so a timeout can say who is missing.
class MpiTransport final : public CheckedTransport {
 public:
  MpiTransport(std::unique_ptr<MpiCommunicator> comm, TransportOptions options, Pieces pieces)
      : CheckedTransport(comm->rank(), comm->ranks(), options, mpi_host()),
        comm_(std::move(comm)),
        progress_(any_thread_may_call_mpi() ? Progress::any_thread : Progress::one_thread),
        longest_term_(divide_up(pieces_per_round, ranks()) * pieces.bytes / std::int64_t{sizeof(float)}),
        exchange_(*comm_, options.device, pieces, options.timeout),
        host_exchange_(*comm_, Device::cpu(), {host_piece_bytes}, options.timeout),
        sent_(static_cast<std::size_t>(ranks())),
        received_(sent_.size()) {}

  [[nodiscard]] std::string_view name() const override { return "mpi"; }
  [[nodiscard]] Progress progress() const override { return progress_; }

 private:
  void check_caller(Stream /*stream*/) const override { require_mpi(); }

  /// The start uses all_gather_host to tell the peers that the device is missing.
  [[nodiscard]] bool gathers_host_on_device() const override { return false; }

  /// An all-gather of `bytes` sends nearly as many, and receives nearly as many.
  void do_reserve(std::size_t bytes) override {
    constexpr std::size_t beyond_any_room = std::size_t{1} << 60U;
    bytes = std::min(bytes, beyond_any_room);
    const std::int64_t floats = reserve_terms(divide_up(static_cast<std::int64_t>(bytes), sizeof(float)));
    exchange_.reserve(2 * std::max(bytes, static_cast<std::size_t>(floats) * sizeof(float)));
  }

  std::int64_t reserve_terms(std::int64_t summed) {
    const std::int64_t floats = ranks() * std::min(divide_up(summed, ranks()), longest_term_);
    if (floats > terms_.size()) terms_ = Buffer(device(), DType::float32, floats);
    return floats;
  }

  void do_all_to_all(std::span<const ConstView> sent, std::span<const View> received,
                     Stream stream) override {
    exchange_.exchange("all_to_all", sent, received, stream);
  }

  void do_all_gather(View data, Stream stream) override { gather(exchange_, "all_gather", data, stream); }
  void do_all_gather_host(View data) override { gather(host_exchange_, "all_gather_host", data, nullptr); }

  void gather(ChunkedExchange& exchange, const char* call, View data, Stream stream) {
    for (int peer = 0; peer < ranks(); ++peer) {
      sent_[peer] = part_of(data, rank()).as_bytes();
      received_[peer] = part_of(data, peer).as_bytes();
    }
    exchange.exchange(call, sent_, received_, stream);
  }

  /// Each rank sums one part, in rank order, and shares the sum. That sends what a ring would, and gives all
  /// ranks the same bits, which MPI_Iallreduce does not promise.
  void do_all_reduce(View data, Stream stream) override {
    const auto per_float = static_cast<std::int64_t>(sizeof(float) / size_of(data.dtype));
    const std::int64_t stride = per_float * reserve_terms(divide_up(data.size, per_float));
    for (std::int64_t done = 0; done < data.size; done += stride) {
      const View stretch = data.slice(done, std::min(stride, data.size - done));
      sum_own_part(stretch, stream);
      gather(exchange_, "all_reduce", stretch, stream);
    }
  }

  void sum_own_part(View data, Stream stream) {
    const View sum = part_of(data, rank());
    const View terms = terms_in(terms_.view(), data.dtype, ranks() * sum.size);
    const auto term_of = [&](int peer) { return terms.slice(peer * sum.size, sum.size); };
    for (int peer = 0; peer < ranks(); ++peer) {
      sent_[peer] = part_of(data, peer).as_bytes();
      received_[peer] = term_of(peer).as_bytes();
    }
    exchange_.exchange("all_reduce", sent_, received_, stream);
    for (int peer = 1; peer < rank(); ++peer) add(term_of(peer), term_of(0), stream);
    if (rank() > 0) add(term_of(0), sum, stream);
    for (int peer = rank() + 1; peer < ranks(); ++peer) add(term_of(peer), sum, stream);
  }

  void do_synchronize(Stream stream) override {
    awaits_gpu_ = true;
    gradwire::synchronize(device(), stream, timeout());
    awaits_gpu_ = false;
  }

  void give_up(const Error& cause) override {
    const bool gpu_is_stuck =
        awaits_gpu_ || (exchange_.gpu_is_copying() && cause.code() == ErrorCode::timeout);
    comm_->abandon();
    exchange_.abandon(gpu_is_stuck);
    host_exchange_.abandon(false);
    if (gpu_is_stuck) keep_until_exit(std::move(terms_));
  }

  std::unique_ptr<MpiCommunicator> comm_;
  Progress progress_;
  std::int64_t longest_term_;  ///< In floats: what all_reduce sends a peer in one round.
  ChunkedExchange exchange_;
  ChunkedExchange host_exchange_;
  std::vector<ConstView> sent_;
  std::vector<View> received_;
  Buffer terms_;
  bool awaits_gpu_ = false;
};

void require_gpu_buffers(Device device) {
  if (!device.is_cuda())
    fail(ErrorCode::invalid_argument, "gpu_buffers needs a GPU, but options.device is cpu");
  if (const std::string why = why_not_cuda_aware(); !why.empty()) {
    fail(ErrorCode::unavailable, "gpu_buffers needs a CUDA-aware MPI, which ", mpi_info().version,
         " is not: ", why);
  }
}

/// Collective. Ranks that differ would cut their messages at different places.
void require_same_choice(Transport& transport, bool gpu_buffers) {
  const std::vector<int> choices = gather_records(transport, gpu_buffers ? 1 : 0);
  const auto first_with = [&](int choice) { return std::ranges::find(choices, choice) - choices.begin(); };
  if (std::max(first_with(0), first_with(1)) < transport.ranks()) {
    fail(ErrorCode::mismatch, "rank ", first_with(1), " sets gpu_buffers, and rank ", first_with(0),
         " does not");
  }
}

std::shared_ptr<Transport> start(MPI_Comm comm, TransportOptions options, Pieces pieces) {
  check_timeout(options.timeout);
  require_mpi();
  clear_leftovers();  // The start's collectives drive what this begins, and the second call reaps it.
  auto transport = std::make_shared<MpiTransport>(std::make_unique<MpiCommunicator>(comm, options.timeout),
                                                  options, pieces);
  require_same_choice(*transport, pieces.on_gpu);
  succeed_or_fail_together(*transport, [&] {
    require_available(options.device);
    if (pieces.on_gpu) require_gpu_buffers(options.device);
  });
  clear_leftovers();
  return transport;
}

}  // namespace

std::shared_ptr<Transport> mpi_transport_in_pieces(MPI_Comm comm, TransportOptions options, int piece_bytes) {
  return start(comm, options, {piece_bytes});
}

}  // namespace comm

std::shared_ptr<Transport> mpi_transport(MPI_Comm comm, TransportOptions options, MpiOptions mpi_options) {
  const bool on_gpu = mpi_options.gpu_buffers;
  return comm::start(comm, options, {on_gpu ? comm::gpu_piece_bytes : comm::host_piece_bytes, on_gpu});
}

}  // namespace gradwire
