#include "comm/mpi/leftovers.hpp"

#include <algorithm>
#include <deque>
#include <list>
#include <mutex>
#include <utility>

namespace gradwire::comm {
namespace {

/// MPI gives a freed communicator's number to a later one, along with the messages that still come for it.
/// A rank cannot know that its peers have stopped sending, so this many wait before the oldest is freed.
constexpr std::size_t most_retired = 16;

struct Transfers {
  std::vector<MPI_Request> requests;
  Buffer memory;
};

struct Leftovers {
  std::mutex mutex;
  std::list<Transfers> transfers;
  std::vector<MPI_Comm> abandoned;
  std::deque<MPI_Comm> retired;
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

/// Begins to receive the messages that wait on `comm`, so that their senders can free them. Needs the lock.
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
    leftovers().transfers.push_back({{request}, std::move(memory)});
  }
}

}  // namespace

void leave_transfers(std::vector<MPI_Request> transfers, Buffer memory) {
  const std::scoped_lock lock(leftovers().mutex);
  leftovers().transfers.push_back({std::move(transfers), std::move(memory)});
}

void leave_communicator(MPI_Comm comm, bool is_abandoned) {
  const std::scoped_lock lock(leftovers().mutex);
  if (is_abandoned) {
    leftovers().abandoned.push_back(comm);
  } else {
    leftovers().retired.push_back(comm);
  }
}

void clear_leftovers() {
  Leftovers& all = leftovers();
  const std::scoped_lock lock(all.mutex);
  std::ranges::for_each(all.abandoned, discard_messages);
  std::ranges::for_each(all.retired, discard_messages);
  for (; all.retired.size() > most_retired; all.retired.pop_front()) MPI_Comm_free(&all.retired.front());
  all.transfers.remove_if([](Transfers& each) { return std::ranges::all_of(each.requests, has_ended); });
}

}  // namespace gradwire::comm
