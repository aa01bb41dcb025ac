#include "comm/mpi/leftovers.hpp"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

namespace gradwire::comm {
namespace {

struct Transfers {
  std::vector<MPI_Request> requests;
  Buffer memory;
};

struct Leftovers {
  std::recursive_mutex mutex;
  std::list<Transfers> transfers;
  std::vector<MPI_Comm> communicators;
};

/// It is never destroyed, since MPI may use the memory until the process ends.
Leftovers& leftovers() {
  static auto* const all = new Leftovers;
  return *all;
}

bool has_ended(MPI_Request& request) {
  int done = 0;
  if (MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS) request = MPI_REQUEST_NULL;
  return request == MPI_REQUEST_NULL;
}

}  // namespace

void leave_transfers(std::vector<MPI_Request> transfers, Buffer memory) {
  const std::scoped_lock lock(leftovers().mutex);
  leftovers().transfers.push_back({std::move(transfers), std::move(memory)});
}

void leave_communicator(MPI_Comm comm) {
  const std::scoped_lock lock(leftovers().mutex);
  leftovers().communicators.push_back(comm);
}

void discard_messages(MPI_Comm comm) {
  int found = 0;
  MPI_Message message = MPI_MESSAGE_NULL;
  MPI_Status status{};
  while (MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &found, &message, &status) == MPI_SUCCESS &&
         found != 0) {
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Buffer memory(Device::cpu(), DType::uint8, bytes);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Imrecv(memory.view().data, bytes, MPI_BYTE, &message, &request);
    leave_transfers({request}, std::move(memory));
  }
}

void clear_leftovers() {
  Leftovers& all = leftovers();
  const std::scoped_lock lock(all.mutex);
  std::ranges::for_each(all.communicators, discard_messages);
  all.transfers.remove_if([](Transfers& each) { return std::ranges::all_of(each.requests, has_ended); });
}

}  // namespace gradwire::comm
