#include "comm/nccl/communicator.hpp"

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include "comm/nccl/gpu.hpp"
#include "core/cuda/runtime.hpp"
#include "core/deadline.hpp"
#include "core/fail.hpp"
#include "core/streams.hpp"

namespace gradwire {
namespace {

constexpr Seconds abort_grace{5};
constexpr const char* earlier_call = "an earlier NCCL call";

void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  fail(ErrorCode::transport, call, " failed: ", ncclGetErrorString(status), detail.empty() ? "" : ": ",
       detail);
}

/// NCCL would carry out an empty send, so both ends leave it out.
ncclResult_t send_and_receive(std::span<const ConstView> sent, std::span<const View> received,
                              ncclComm_t comm, Stream stream) {
  check(ncclGroupStart(), "ncclGroupStart");
  try {
    for (int peer = 0; peer < std::ssize(sent); ++peer) {
      const ConstView out = sent[peer];
      const View in = received[peer];
      if (out.size > 0) check(ncclSend(out.data, out.bytes(), ncclUint8, peer, comm, stream), "ncclSend");
      if (in.size > 0) check(ncclRecv(in.data, in.bytes(), ncclUint8, peer, comm, stream), "ncclRecv");
    }
  } catch (const Error&) {
    ncclGroupEnd();  // An open group would swallow this thread's later calls.
    throw;
  }
  return ncclGroupEnd();
}

}  // namespace

NcclId make_nccl_id() {
  comm::require_nccl(Device::cuda());
  ncclUniqueId id{};
  check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return std::bit_cast<NcclId>(id);
}

namespace comm {

template <class Work>
auto NcclCommunicator::inside_nccl(Work work) {
  const std::scoped_lock lock(mutex_);
  // Copies of an exception share their text, so each thread gets a new one.
  if (failure_) throw Error(failure_->code(), failure_->what());
  return work();
}

template <class Enqueue>
void NcclCommunicator::launch(const char* call, bool has_work, Stream stream, Enqueue enqueue) {
  is_ready(earlier_call);
  if (!has_work) return;
  // A full launch queue blocks a count, so the counts stay outside the lock that the watchdog needs.
  const gpu::DeviceScope scope(options_.device);
  counter_.begin(stream);
  check(inside_nccl(enqueue), call);
  complete(call);
  counter_.end(stream);
}

template <class Done>
bool NcclCommunicator::wait_until(Done done) const {
  for (bool finished = false; !finished;) {
    const std::uint32_t ended = counter_.read().ended;
    const auto has_news = [&] {
      finished = done();
      return finished || counter_.read().ended != ended;
    };
    if (!poll_until(options_.timeout, has_news)) return false;
  }
  return true;
}

NcclCommunicator::NcclCommunicator(const NcclId& id, int rank, int ranks, TransportOptions options)
    : rank_(rank), ranks_(ranks), options_(options), counter_(options.device) {
  const gpu::DeviceScope scope(options.device);
  context_ = gpu::current_context();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  try {
    const char* const call = "ncclCommInitRankConfig";
    check(ncclCommInitRankConfig(&comm_, ranks, std::bit_cast<ncclUniqueId>(id), rank, &config), call);
    complete(call);
    watchdog_.emplace(
        options.timeout, [this] { return counter_.read(); }, [this](bool overdue) { inspect(overdue); });
  } catch (const Error& error) {
    abort(error);
    close();
    throw;
  }
}

bool NcclCommunicator::close() noexcept {
  if (std::exchange(closed_, true)) return has_ended();
  try {
    const gpu::DeviceScope scope(options_.device);
    check(inside_nccl([&] { return ncclCommFinalize(comm_); }), "ncclCommFinalize");
    complete("ncclCommFinalize");
    watchdog_.reset();
    inside_nccl([&] { release(ncclCommDestroy, options_.timeout); });
  } catch (const Error& error) {
    abort(error);
  }
  watchdog_.reset();
  if (released_.valid()) released_.wait_until(release_deadline_);
  if (failure_) counter_.abandon();
  return has_ended();
}

/// ncclCommAbort returns only when the communicator's kernels have ended, and its graphs are destroyed.
/// Of several ranks in one process only the last one's waits, and the others wait in cudaFree.
bool NcclCommunicator::has_ended() const {
  return !failure_ || (released_.valid() && released_.wait_for(Seconds(0)) == std::future_status::ready);
}

void NcclCommunicator::abort(const Error& cause) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_.emplace(cause.code(), cause.what());
  release(ncclCommAbort, abort_grace);
}

/// ncclCommAbort and ncclCommDestroy block even on a nonblocking communicator, and with a dead peer they may
/// never return. So they run on a thread that close() leaves behind after `patience`.
///
/// NCCL sets that thread's device again when it is done, which must not be GPU 0 by default. The thread gets
/// its context from the driver, since cudaSetDevice could fail, or wait behind the call that is to be
/// aborted.
void NcclCommunicator::release(ncclResult_t (*end)(ncclComm_t), Seconds patience) noexcept {
  if (comm_ == nullptr) return;
  try {
    std::packaged_task<ncclResult_t(ncclComm_t)> task([end, context = context_](ncclComm_t comm) {
      gpu::set_context(context);
      return end(comm);
    });
    released_ = task.get_future();
    release_deadline_ = std::chrono::steady_clock::now() + patience;
    std::thread(std::move(task), std::exchange(comm_, nullptr)).detach();
  } catch (const std::exception&) {
    released_ = {};  // With no thread to be had, a leak is better than a hang.
  }
}

void NcclCommunicator::inspect(bool overdue) noexcept {
  {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
  }
  try {
    is_ready(earlier_call);
    if (overdue) time_out("its peers in a collective on " + name_of(options_.device));
  } catch (const Error& error) {
    abort(error);
  }
}

void NcclCommunicator::all_gather(View data, Stream stream) {
  const std::int64_t part = data.size / ranks_;
  const View mine = data.slice(rank_ * part, part);
  launch("ncclAllGather", part > 0, stream,
         [&] { return ncclAllGather(mine.data, data.data, mine.bytes(), ncclUint8, comm_, stream); });
}

void NcclCommunicator::all_to_all(std::span<const ConstView> sent, std::span<const View> received,
                                  Stream stream) {
  const auto has_data = [](ConstView view) { return view.size > 0; };
  const bool has_work = std::ranges::any_of(sent, has_data) || std::ranges::any_of(received, has_data);
  launch("a group of ncclSend and ncclRecv", has_work, stream,
         [&] { return send_and_receive(sent, received, comm_, stream); });
}

void NcclCommunicator::all_reduce(View data, Stream stream) {
  const auto count = static_cast<std::size_t>(data.size);
  const ncclDataType_t narrow = data.dtype == DType::bfloat16 ? ncclBfloat16 : ncclFloat16;
  const ncclDataType_t type = data.dtype == DType::float32 ? ncclFloat32 : narrow;
  launch("ncclAllReduce", count > 0, stream,
         [&] { return ncclAllReduce(data.data, data.data, count, type, ncclSum, comm_, stream); });
}

void NcclCommunicator::synchronize(Stream stream) {
  const bool finished = wait_until([&] {
    // In this order, a stream that drained because of an error is not taken for a success.
    const bool idle = gpu::is_idle(options_.device, stream);
    return is_ready(earlier_call) && idle;
  });
  if (!finished) time_out("its peers or for work on " + name_of(options_.device));
}

void NcclCommunicator::raise_failure() { is_ready(earlier_call); }

bool NcclCommunicator::is_ready(const char* call) {
  ncclResult_t state = ncclSuccess;
  check(inside_nccl([&] { return ncclCommGetAsyncError(comm_, &state); }), call);
  check(state, call);
  return state == ncclSuccess;
}

void NcclCommunicator::complete(const char* call) {
  if (!wait_until([&] { return is_ready(call); })) time_out(concat("its peers in ", call));
}

void NcclCommunicator::time_out(const std::string& what) const {
  fail(ErrorCode::timeout, "rank ", rank_, " of ", ranks_, " waited ", options_.timeout.count(), " s for ",
       what);
}

}  // namespace comm
}  // namespace gradwire
