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
  std::recursive_mutex mutex;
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

/// Begins to receive the messages that wait on `comm`, so that their senders can free them.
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

void free_retired(std::size_t kept) {
  Leftovers& all = leftovers();
  const std::scoped_lock lock(all.mutex);
  for (; all.retired.size() > kept; all.retired.pop_front()) MPI_Comm_free(&all.retired.front());
}

/// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF. It may then wait for each spawned or
/// connected job with which a communicator is left.
void free_at_finalize() {
  const auto free_all = [](MPI_Comm /*comm*/, int /*key*/, void* /*value*/, void* /*state*/) -> int {
    free_retired(0);
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_all, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  MPI_Comm_free_keyval(&key);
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
  static std::once_flag registered;
  std::call_once(registered, free_at_finalize);
  Leftovers& all = leftovers();
  const std::scoped_lock lock(all.mutex);
  std::ranges::for_each(all.abandoned, discard_messages);
  std::ranges::for_each(all.retired, discard_messages);
  free_retired(most_retired);
  all.transfers.remove_if([](Transfers& each) { return std::ranges::all_of(each.requests, has_ended); });
}

}  // namespace gradwire::comm
