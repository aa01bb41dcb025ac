#include <cstdlib>
#include <cstring>
#include <iostream>

#include "comm/failure/rank.hpp"
#include "core/cuda/runtime.hpp"
#include "gradwire/buffer.hpp"
#include "gradwire/nccl.hpp"
#include "gradwire/sharer.hpp"

// Usage: nccl_rank_test FOLDER stopped|killed SECONDS RANK start|average|COLLECTIVE HABIT
// The habit is how a survivor waits for the collective that the victim never joins.
namespace gradwire::test {
namespace {

constexpr Device first_gpu = Device::cuda();

struct Role {
  std::string fate;
  Seconds timeout;
  int rank;
  std::string call;
  std::string habit;
};

NcclId share_id(const Folder& folder, int rank) {
  NcclId id;
  if (rank == 0) {
    id = make_nccl_id();
    folder.post("id", {reinterpret_cast<const char*>(id.bytes.data()), id.bytes.size()});
  }
  folder.await("id");
  std::memcpy(id.bytes.data(), folder.read("id").data(), id.bytes.size());
  return id;
}

template <class Queue>
void replay_from_graph(Stream stream, Queue queue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  gpu::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "cudaStreamBeginCapture");
  queue();
  gpu::check(cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
  gpu::check(cudaGraphInstantiate(&replay, graph, 0), "cudaGraphInstantiate");
  gpu::check(cudaGraphLaunch(replay, stream), "cudaGraphLaunch");
  gpu::check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  gpu::check(cudaGraphExecDestroy(replay), "cudaGraphExecDestroy");
  gpu::check(cudaGraphDestroy(graph), "cudaGraphDestroy");
}

/// Apart from "synchronize", the habits have no deadline of their own.
void survive(const Role& role, std::shared_ptr<Transport>& transport, View data, Stream stream) {
  std::optional<Buffer> spare(std::in_place, first_gpu, DType::uint8, 1);
  const auto queue = [&] { call_collective(*transport, role.call, data, stream); };
  if (role.habit == "graph") {
    replay_from_graph(stream, queue);
  } else {
    queue();
  }
  if (role.habit == "queue") {
    for (int call = 0; call < 100'000; ++call) queue();
  }
  if (role.habit == "free") spare.reset();
  if (role.habit == "destroy") transport.reset();
  if (role.habit == "synchronize") transport->synchronize(stream);
  gpu::check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  if (transport) transport->all_gather({}, stream);
}

void run(const Folder& folder, const Role& role) {
  const OwnedStream stream(first_gpu);
  const Buffer data = Buffer::zeros(first_gpu, DType::float32, job_ranks << 10);
  const NcclId id = share_id(folder, role.rank);
  folder.meet("ready", role.rank, job_ranks);
  const auto start = [&] { return nccl_transport(id, role.rank, job_ranks, {first_gpu, role.timeout}); };
  if (role.call == "start") {
    if (role.rank == victim) meet_fate(role.fate);
    report(folder, role.call, role.rank, start);
    return;
  }
  std::shared_ptr transport = start();
  std::optional<Sharer> sharer;
  if (role.call == "average") sharer.emplace(transport, std::vector<TensorSpec>{{"weight", data.size()}});
  const auto step = [&] {
    sharer->average(std::array{data.view()}, stream.get());
    gpu::check(cudaStreamSynchronize(stream.get()), "cudaStreamSynchronize");
  };
  if (sharer) step();
  folder.meet("started", role.rank, job_ranks);
  if (role.rank == victim) meet_fate(role.fate);
  report(folder, role.call, role.rank, [&] {
    if (!sharer) survive(role, transport, data.view(), stream.get());
    while (sharer) step();
  });
  if (sharer && std::ssize(sharer->state(stream.get())) < data.size())
    throw std::runtime_error("no residuals");
  // Otherwise the exit of one survivor could free the other.
  folder.meet("end", role.rank, victim);
}

}  // namespace
}  // namespace gradwire::test

int main(int argc, char** argv) {
  if (argc != 7) return 2;
  // Each process poses as a host of its own, and NCCL's sockets stay on loopback.
  setenv("NCCL_HOSTID", argv[4], 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_RAS_ENABLE", "0", 1);
  try {
    gradwire::test::run(gradwire::test::Folder(argv[1]), {argv[2], gradwire::Seconds(std::stod(argv[3])),
                                                          std::stoi(argv[4]), argv[5], argv[6]});
    return gradwire::test::survivor_status;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
