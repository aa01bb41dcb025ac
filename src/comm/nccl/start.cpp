#include <cstdlib>
#include <functional>
#include <map>
#include <string_view>

#include "comm/agreement.hpp"
#include "comm/checked_transport.hpp"
#include "comm/nccl/gpu.hpp"
#include "core/fail.hpp"
#include "gradwire/nccl.hpp"

namespace gradwire {
namespace {

/// NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes them look like two hosts.
struct Seat {
  comm::GpuUuid gpu{};
  std::size_t host_id = 0;

  friend auto operator<=>(const Seat&, const Seat&) = default;
};

Seat seat_on(Device device) {
  const char* const host_id = std::getenv("NCCL_HOSTID");
  return {comm::uuid_of(device), std::hash<std::string_view>{}(host_id == nullptr ? "" : host_id)};
}

void require_distinct(const std::vector<Seat>& seats) {
  std::map<Seat, std::size_t> holders;
  for (std::size_t rank = 0; rank < seats.size(); ++rank) {
    const auto [holder, was_free] = holders.emplace(seats[rank], rank);
    if (!was_free) {
      fail(ErrorCode::invalid_argument, "ranks ", holder->second, " and ", rank,
           " are on the same GPU, which NCCL refuses; give each rank its own in options.device, "
           "or use the MPI transport");
    }
  }
}

}  // namespace

std::shared_ptr<Transport> detail::start_nccl(Transport& peers, std::optional<Device> device,
                                              Seconds timeout) {
  TransportOptions options{.timeout = timeout};
  Seat seat;
  comm::succeed_or_fail_together(peers, [&] {
    options.device = device ? *device : comm::current_gpu();
    comm::require_nccl(options.device);
    seat = seat_on(options.device);
  });
  require_distinct(comm::gather_records(peers, seat));

  // An id opens a socket that waits for all ranks, so it is made only when they are sure to come.
  NcclId id;
  comm::succeed_or_fail_together(peers, [&] {
    if (peers.rank() == 0) id = make_nccl_id();
  });
  id = comm::gather_records(peers, id).front();
  return comm::connect_nccl(id, peers.rank(), peers.ranks(), options, peers.host());
}

std::shared_ptr<Transport> nccl_transport(const NcclId& id, int rank, int ranks, TransportOptions options) {
  return comm::connect_nccl(id, rank, ranks, options, comm::this_host());
}

}  // namespace gradwire
