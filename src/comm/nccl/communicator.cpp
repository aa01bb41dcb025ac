#include "comm/nccl/communicator.hpp"

#include <bit>
#include <future>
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

void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  const std::string_view detail = ncclGetLastError(nullptr);
  fail(ErrorCode::transport, call, " failed: ", ncclGetErrorString(status), detail.empty() ? "" : ": ",
       detail);
}

/// ncclCommAbort and ncclCommDestroy block even on a nonblocking communicator, and with a dead peer they may
/// never return. So they run on a thread that is left behind after `patience`.
void release(ncclResult_t (*end)(ncclComm_t), ncclComm_t comm, Seconds patience) noexcept {
  try {
    std::packaged_task<ncclResult_t(ncclComm_t)> task(end);
    const auto ended = task.get_future();
    std::thread thread(std::move(task), comm);
    if (ended.wait_for(patience) == std::future_status::ready) {
      thread.join();
    } else {
      thread.detach();
    }
  } catch (const std::exception&) {
    // With no thread to be had, a leak is better than a hang.
  }
}

}  // namespace

NcclId make_nccl_id() {
  comm::require_nccl(Device::cuda());
  ncclUniqueId id{};
  check(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return std::bit_cast<NcclId>(id);
}

namespace comm {

NcclCommunicator::NcclCommunicator(const NcclId& id, int rank, int size, TransportOptions options)
    : rank_(rank), size_(size), options_(options) {
  const gpu::DeviceScope scope(options.device);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  try {
    complete("ncclCommInitRankConfig",
             ncclCommInitRankConfig(&comm_, size, std::bit_cast<ncclUniqueId>(id), rank, &config));
  } catch (const Error&) {
    abort();
    throw;
  }
}

NcclCommunicator::~NcclCommunicator() {
  if (comm_ == nullptr) return;
  try {
    const gpu::DeviceScope scope(options_.device);
    complete("ncclCommFinalize", ncclCommFinalize(comm_));
    release(ncclCommDestroy, comm_, options_.timeout);
  } catch (const std::exception&) {
    abort();
  }
}

void NcclCommunicator::abort() noexcept {
  if (comm_ != nullptr) release(ncclCommAbort, std::exchange(comm_, nullptr), abort_grace);
}

void NcclCommunicator::all_gather(View data, Stream stream) {
  is_ready("an earlier NCCL call");
  const gpu::DeviceScope scope(options_.device);
  const std::int64_t part = data.size / size_;
  const View mine = data.slice(rank_ * part, part);
  complete("ncclAllGather", ncclAllGather(mine.data, data.data, mine.bytes(), ncclUint8, comm_, stream));
}

/// NCCL would carry out an empty send, so both ends leave it out.
void NcclCommunicator::all_to_all(std::span<const ConstView> sent, std::span<const View> received,
                                  Stream stream) {
  is_ready("an earlier NCCL call");
  const gpu::DeviceScope scope(options_.device);
  check(ncclGroupStart(), "ncclGroupStart");
  try {
    for (int peer = 0; peer < size_; ++peer) {
      const ConstView out = sent[peer];
      const View in = received[peer];
      if (out.size > 0) check(ncclSend(out.data, out.bytes(), ncclUint8, peer, comm_, stream), "ncclSend");
      if (in.size > 0) check(ncclRecv(in.data, in.bytes(), ncclUint8, peer, comm_, stream), "ncclRecv");
    }
  } catch (const Error&) {
    ncclGroupEnd();  // An open group would swallow this thread's later calls.
    throw;
  }
  complete("a group of ncclSend and ncclRecv", ncclGroupEnd());
}

void NcclCommunicator::all_reduce(View data, Stream stream) {
  is_ready("an earlier NCCL call");
  const gpu::DeviceScope scope(options_.device);
  const auto count = static_cast<std::size_t>(data.size);
  const ncclDataType_t type = data.dtype == DType::bfloat16 ? ncclBfloat16 : ncclFloat32;
  complete("ncclAllReduce", ncclAllReduce(data.data, data.data, count, type, ncclSum, comm_, stream));
}

void NcclCommunicator::synchronize(Stream stream) const {
  const bool finished = poll_until(options_.timeout, [&] {
    // In this order, a stream that drained because of an error is not taken for a success.
    const bool idle = gpu::is_idle(options_.device, stream);
    return is_ready("an earlier NCCL call") && idle;
  });
  if (!finished) {
    fail(ErrorCode::timeout, "rank ", rank_, " of ", size_, " waited ", options_.timeout.count(),
         " s for its peers or for work on ", name_of(options_.device));
  }
}

bool NcclCommunicator::is_ready(const char* call) const {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(comm_, &state), call);
  check(state, call);
  return state == ncclSuccess;
}

void NcclCommunicator::complete(const char* call, ncclResult_t status) const {
  check(status, call);
  if (!poll_until(options_.timeout, [&] { return is_ready(call); })) {
    fail(ErrorCode::timeout, "rank ", rank_, " of ", size_, " waited ", options_.timeout.count(),
         " s for its peers in ", call);
  }
}

}  // namespace comm
}  // namespace gradwire
