#include "support/ranks.hpp"

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "gradwire/nccl.hpp"

namespace gradwire::test {
namespace {

std::shared_ptr<Transport> split_threads(Transport& world, bool is_member, Seconds timeout) {
  const std::vector<int> members = comm::gather_records(world, is_member ? 1 : 0);
  const auto members_before = [&](int rank) {
    return std::count(members.begin(), members.begin() + rank, 1);
  };
  std::vector<std::shared_ptr<Transport>> made;
  if (world.rank() == 0) {
    made = in_process_transports(static_cast<int>(members_before(world.ranks())), {world.device(), timeout});
  }
  std::shared_ptr<Transport>* first = comm::gather_records(world, std::array{made.data()}).front().front();
  std::shared_ptr<Transport> mine = is_member ? std::move(first[members_before(world.rank())]) : nullptr;
  comm::succeed_or_fail_together(world, [] {});  // Rank 0 keeps its vector until all have taken theirs.
  return mine;
}

Launcher thread_launcher() {
  Launcher threads{.split = split_threads};
  for (const Device device : {Device::cpu(), Device::cuda()}) {
    for (const int ranks : {1, 2, 3, 5}) threads.setups.push_back({"in-process", device, ranks});
  }
  threads.run = [](const RanksSetup& setup, const RankBody& body) {
    run_threads(in_process_transports(setup.ranks, {setup.device, test_timeout}), body);
  };
  return threads;
}

}  // namespace

std::string label_of(const RanksSetup& setup) {
  std::string label = concat(setup.transport, setup.device.is_cuda() ? "_cuda_" : "_cpu_", setup.ranks);
  std::ranges::replace(label, '-', '_');
  return label;
}

Launcher& launcher() {
  static Launcher chosen = thread_launcher();
  return chosen;
}

void run_rank(const std::shared_ptr<Transport>& transport, const RankBody& body) {
  SCOPED_TRACE(concat("rank ", transport->rank(), " of ", transport->ranks()));
  try {
    const OwnedStream stream(transport->device());
    body(transport, stream.get());
  } catch (const std::exception& error) {
    ADD_FAILURE() << "exception: " << error.what();
  }
}

void run_threads(std::vector<std::shared_ptr<Transport>> transports, const RankBody& body) {
  std::vector<std::jthread> threads;
  threads.reserve(transports.size());
  for (auto& transport : transports) {
    threads.emplace_back([&] { run_rank(std::exchange(transport, nullptr), body); });
  }
}

void RanksTest::SetUp() {
  if (device().is_cuda()) {
    static const std::string why_no_gpu = cuda_info().why_unavailable;
    if (!why_no_gpu.empty()) GTEST_SKIP() << why_no_gpu;
  }
  if (GetParam().transport == "nccl") {
    const std::string why_no_nccl = nccl_info().why_unavailable;
    if (!why_no_nccl.empty()) GTEST_SKIP() << why_no_nccl;
  }
}

}  // namespace gradwire::test
