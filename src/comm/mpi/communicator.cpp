#include "comm/mpi/communicator.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "comm/staging.hpp"
#include "core/deadline.hpp"
#include "core/fail.hpp"

namespace gradwire::comm {
namespace {

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::transport, call, " failed: ", text.data());
}

bool thread_may_call() {
  int level = MPI_THREAD_SINGLE;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  return level >= MPI_THREAD_SERIALIZED || is_main != 0;
}

}  // namespace

bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

void require_mpi() {
  if (!mpi_is_running()) {
    fail(ErrorCode::unavailable, "MPI can be used only between MPI_Init and MPI_Finalize");
  }
  if (!thread_may_call()) {
    fail(ErrorCode::invalid_argument,
         "only the thread that initialised MPI may use it; ask MPI_Init_thread for MPI_THREAD_SERIALIZED");
  }
}

MpiCommunicator::MpiCommunicator(MPI_Comm original, Seconds timeout)
    : timeout_(timeout), comm_(std::make_shared<MPI_Comm>(MPI_COMM_NULL)) {
  require_mpi();
  if (original == MPI_COMM_NULL) fail(ErrorCode::invalid_argument, "the communicator is MPI_COMM_NULL");
  int is_inter = 0;
  check(MPI_Comm_test_inter(original, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) fail(ErrorCode::invalid_argument, "a transport cannot use an intercommunicator");
  check(MPI_Comm_rank(original, &rank_), "MPI_Comm_rank");
  check(MPI_Comm_size(original, &size_), "MPI_Comm_size");
  layout_ = std::make_shared<std::vector<int>>(2 * static_cast<std::size_t>(size_));
  try {
    complete("MPI_Comm_idup", MPI_Comm_idup(original, comm_.get(), &request_));
  } catch (const Error&) {
    keep_until_exit(comm_);
    throw;
  }
  check(MPI_Comm_set_errhandler(*comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
}

MpiCommunicator::~MpiCommunicator() {
  if (request_ == MPI_REQUEST_NULL && mpi_is_running() && thread_may_call()) MPI_Comm_free(comm_.get());
}

void MpiCommunicator::all_gather(View data) {
  complete("MPI_Iallgather", MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, data.data, part_bytes(data),
                                            MPI_BYTE, *comm_, &request_));
}

void MpiCommunicator::all_to_all(ConstView sent, View received) {
  const int part = part_bytes(sent);
  complete("MPI_Ialltoall",
           MPI_Ialltoall(sent.data, part, MPI_BYTE, received.data, part, MPI_BYTE, *comm_, &request_));
}

void MpiCommunicator::all_gather_uneven(View data, std::span<const std::int64_t> bytes) {
  int* counts = layout_->data();
  int* offsets = counts + size_;
  std::ranges::transform(bytes, counts, [](std::int64_t count) { return static_cast<int>(count); });
  std::exclusive_scan(counts, counts + size_, offsets, 0);
  try {
    complete("MPI_Iallgatherv", MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, data.data, counts,
                                                offsets, MPI_BYTE, *comm_, &request_));
  } catch (const Error&) {
    keep_until_exit(layout_);
    throw;
  }
}

int MpiCommunicator::part_bytes(ConstView data) const { return static_cast<int>(data.bytes()) / size_; }

void MpiCommunicator::complete(const char* call, int status) {
  check(status, call);
  const bool completed = poll_until(timeout_, [&] {
    // Data moves only inside MPI_Test, a few fragments a call, so one call between pauses would throttle it.
    constexpr int tests_between_pauses = 16;
    int done = 0;
    for (int test = 0; test < tests_between_pauses && done == 0; ++test) {
      check(MPI_Test(&request_, &done, MPI_STATUS_IGNORE), call);
    }
    return done != 0;
  });
  if (!completed) {
    fail(ErrorCode::timeout, "rank ", rank_, " of ", size_, " waited ", timeout_.count(),
         " s for its peers in ", call);
  }
}

}  // namespace gradwire::comm
