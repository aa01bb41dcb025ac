#include "comm/mpi/communicator.hpp"

#include <array>

#include "comm/leak.hpp"
#include "comm/mpi/leftovers.hpp"
#include "core/deadline.hpp"
#include "core/fail.hpp"

namespace gradwire::comm {
namespace {

bool thread_may_call() {
  int is_main = 0;
  MPI_Is_thread_main(&is_main);
  return is_main != 0 || any_thread_may_call_mpi();
}

}  // namespace

void check_mpi(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::transport, call, " failed: ", text.data());
}

int test_some(std::span<MPI_Request> requests, std::span<int> indices, std::span<MPI_Status> statuses) {
  int count = 0;
#ifdef OPEN_MPI
  const int status = MPI_Testsome(static_cast<int>(requests.size()), requests.data(), &count, indices.data(),
                                  statuses.data());
  if (status == MPI_ERR_IN_STATUS) return count;
  check_mpi(status, "MPI_Testsome");
  if (count == MPI_UNDEFINED) return 0;
  for (MPI_Status& ended : statuses.first(count)) ended.MPI_ERROR = MPI_SUCCESS;
#else
  // MPICH gives an error in MPI_Testsome to the handler of MPI_COMM_WORLD, which ends the job.
  for (int index = 0; index < std::ssize(requests); ++index) {
    if (requests[index] == MPI_REQUEST_NULL) continue;
    int done = 0;
    const int error = MPI_Test(&requests[index], &done, &statuses[count]);
    if (done == 0 && error == MPI_SUCCESS) continue;
    statuses[count].MPI_ERROR = error;
    indices[count++] = index;
  }
#endif
  return count;
}

bool has_other_size(const MPI_Status& status, int error, std::int64_t bytes) {
  int found = 0;
  if (error != MPI_SUCCESS) {
    MPI_Error_class(error, &found);
    return found == MPI_ERR_TRUNCATE;
  }
  MPI_Get_count(&status, MPI_BYTE, &found);
  return found != bytes;
}

bool any_thread_may_call_mpi() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level >= MPI_THREAD_SERIALIZED;
}

std::string mpi_host() {
  std::array<char, MPI_MAX_PROCESSOR_NAME + 1> name{};
  int length = 0;
  check_mpi(MPI_Get_processor_name(name.data(), &length), "MPI_Get_processor_name");
  return name.data();
}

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
    : comm_(std::make_shared<MPI_Comm>(MPI_COMM_NULL)) {
  if (original == MPI_COMM_NULL) fail(ErrorCode::invalid_argument, "the communicator is MPI_COMM_NULL");
  int is_inter = 0;
  check_mpi(MPI_Comm_test_inter(original, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) fail(ErrorCode::invalid_argument, "a transport cannot use an intercommunicator");
  check_mpi(MPI_Comm_rank(original, &rank_), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(original, &ranks_), "MPI_Comm_size");
  try {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Comm_idup(original, comm_.get(), &request), "MPI_Comm_idup");
    const bool copied = poll_until(timeout, [&] {
      int done = 0;
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Comm_idup");
      return done != 0;
    });
    if (!copied) {
      fail(ErrorCode::timeout, "rank ", rank_, " of ", ranks_, " waited ", timeout.count(),
           " s for its peers in MPI_Comm_idup");
    }
  } catch (const Error&) {
    keep_until_exit(comm_);
    throw;
  }
  check_mpi(MPI_Comm_set_errhandler(*comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
}

MpiCommunicator::~MpiCommunicator() { leave_communicator(*comm_, abandoned_); }

}  // namespace gradwire::comm
