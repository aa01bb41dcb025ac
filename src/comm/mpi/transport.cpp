#include <algorithm>
#include <utility>
#include <vector>

#include "comm/add.hpp"
#include "comm/checked_transport.hpp"
#include "comm/mpi/communicator.hpp"
#include "comm/staging.hpp"
#include "comm/together.hpp"
#include "gradwire/mpi.hpp"

namespace gradwire {
namespace comm {
namespace {

constexpr std::int64_t float_bytes = sizeof(float);

std::int64_t divide_up(std::int64_t value, std::int64_t divisor) { return (value + divisor - 1) / divisor; }

/// MPI sees only buffers that this class owns, a piece at a time. So counts fit an int, and a collective that
/// timed out, which cannot be cancelled, never touches the caller's memory.
class MpiTransport final : public CheckedTransport {
 public:
  MpiTransport(std::unique_ptr<MpiCommunicator> comm, TransportOptions options)
      : CheckedTransport(comm->rank(), comm->size(), options),
        comm_(std::move(comm)),
        part_limit_(largest_part(size())),
        needs_pinned_(options.device.is_cuda() && !mpi_info().cuda_aware),
        piece_bytes_(static_cast<std::size_t>(size())) {}

  [[nodiscard]] std::string_view name() const override { return "mpi"; }

 private:
  void check_caller(Stream /*stream*/) const override { require_mpi(); }

  /// Room for two pieces: all_reduce sends from one and receives into the other.
  void do_reserve(std::size_t bytes) override {
    const auto piece = static_cast<std::int64_t>(std::min<std::size_t>(bytes, size() * part_limit_));
    const std::int64_t floats = 2 * divide_up(piece, size() * float_bytes) * size();
    if (floats <= staging_.size()) return;
    staging_ = needs_pinned_ ? Buffer::pinned(device(), DType::float32, floats)
                             : Buffer(device(), DType::float32, floats);
  }

  void do_all_gather(View data, Stream stream) override {
    do_reserve(data.bytes());
    gather_in_pieces(*this, data, staging_.view().as_bytes(), part_limit_, stream, [&](View piece) {
      drain(stream);
      comm_->all_gather(piece);
    });
    drain(stream);
  }

  void do_all_gather_uneven(View data, std::span<const std::int64_t> used, Stream stream) override {
    do_reserve(data.bytes());
    const std::int64_t longest = std::ranges::max(used);
    for (std::int64_t done = 0; done < longest; done += part_limit_) {
      std::ranges::transform(used, piece_bytes_.begin(), [&](std::int64_t bytes) {
        return std::clamp<std::int64_t>(bytes - done, 0, part_limit_);
      });
      gather_uneven_piece(data, done, stream);
    }
    drain(stream);
  }

  /// Gathers piece_bytes_ of each part, from byte `first` on.
  void gather_uneven_piece(View data, std::int64_t first, Stream stream) {
    const View staging = staging_.view().as_bytes();
    const std::int64_t part = data.size / size();
    const auto for_each_owner = [&](auto body) {
      std::int64_t offset = 0;
      for (int owner = 0; owner < size(); ++owner) {
        const std::int64_t bytes = piece_bytes_[owner];
        body(owner, data.slice((owner * part) + first, bytes), staging.slice(offset, bytes));
        offset += bytes;
      }
    };
    for_each_owner([&](int owner, View in_data, View staged) {
      if (owner == rank()) copy(in_data, staged, stream);
    });
    drain(stream);
    comm_->all_gather_uneven(staging, piece_bytes_);
    for_each_owner([&](int owner, View in_data, View staged) {
      if (owner != rank()) copy(staged, in_data, stream);
    });
  }

  void do_all_gather_host(View data) override {
    const std::int64_t bytes = std::min(data.size, size() * part_limit_);
    if (bytes > host_staging_.size()) host_staging_ = Buffer(Device::cpu(), DType::uint8, bytes);
    gather_in_pieces(*this, data, host_staging_.view(), part_limit_, nullptr,
                     [&](View piece) { comm_->all_gather(piece); });
  }

  void do_all_reduce(View data, Stream stream) override {
    do_reserve(data.bytes());
    const std::int64_t piece = size() * part_limit_ / float_bytes;
    for (std::int64_t done = 0; done < data.size; done += piece) {
      reduce_piece(data.slice(done, std::min(piece, data.size - done)), stream);
    }
    drain(stream);
  }

  /// Each rank sums one part, in rank order, and shares the sum. That sends what a ring would, and gives all
  /// ranks the same bits, which MPI_Iallreduce does not promise.
  void reduce_piece(View data, Stream stream) {
    const std::int64_t part = divide_up(data.size, size());
    const View mine = staging_.view().slice(0, size() * part);
    const View terms = staging_.view().slice(mine.size, mine.size);
    copy(data, mine.slice(0, data.size), stream);
    drain(stream);  // The host zeroes the padding at once, while the last piece may still be leaving.
    zero(mine.slice(data.size, mine.size - data.size), stream);
    drain(stream);
    comm_->all_to_all(mine, terms);

    const View sum = mine.slice(rank() * part, part);
    copy(terms.slice(0, part), sum, stream);
    for (int peer = 1; peer < size(); ++peer) add(terms.slice(peer * part, part), sum, stream);
    drain(stream);
    comm_->all_gather(mine);
    copy(mine.slice(0, data.size), data, stream);
  }

  /// MPI knows nothing of streams, and the next call may come on another one.
  void drain(Stream stream) const { gradwire::synchronize(device(), stream, timeout()); }

  void give_up(const Error& /*cause*/) override {
    keep_until_exit(std::move(staging_));
    keep_until_exit(std::move(host_staging_));
  }

  std::unique_ptr<MpiCommunicator> comm_;
  std::int64_t part_limit_;
  bool needs_pinned_;
  std::vector<std::int64_t> piece_bytes_;  ///< Each rank's share of an uneven piece.
  Buffer staging_;
  Buffer host_staging_;
};

}  // namespace
}  // namespace comm

std::shared_ptr<Transport> mpi_transport(MPI_Comm comm, TransportOptions options) {
  comm::check_timeout(options.timeout);
  auto transport = std::make_shared<comm::MpiTransport>(
      std::make_unique<comm::MpiCommunicator>(comm, options.timeout), options);
  comm::succeed_or_fail_together(*transport, [&] { require_available(options.device); });
  return transport;
}

}  // namespace gradwire
