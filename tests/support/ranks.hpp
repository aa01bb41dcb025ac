#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "gradwire/transport.hpp"
#include "support/devices.hpp"

namespace gradwire::test {

struct RanksSetup {
  std::string transport;  ///< As Transport::name gives it.
  Device device;
  int ranks = 0;
};

/// Such as "in_process_cpu_3" or "nccl_cuda_3". CTest picks cases by it.
std::string label_of(const RanksSetup& setup);
inline std::ostream& operator<<(std::ostream& out, const RanksSetup& setup) { return out << label_of(setup); }

/// A rank's transport, as a test body gets it.
using Peer = const std::shared_ptr<Transport>&;
using RankBody = std::function<void(Peer, Stream)>;

/// Long enough for a busy machine. Only a failing test waits for it.
inline constexpr Seconds test_timeout{60};

/// How this program runs its ranks: as threads, unless main says otherwise before it starts GoogleTest.
struct Launcher {
  std::vector<RanksSetup> setups;
  std::function<void(const RanksSetup&, const RankBody&)> run;
  /// Collective over `world`, which `run` gave. Gives the members a new transport of its kind, in their
  /// order.
  std::function<std::shared_ptr<Transport>(Transport& world, bool is_member, Seconds timeout)> split;
};
Launcher& launcher();

/// Runs `body` with a new stream, and reports what it throws as a failure.
void run_rank(const std::shared_ptr<Transport>& transport, const RankBody& body);

/// Runs `body` on a thread for each transport. A thread drops its transport when it is done, so that a rank
/// that fails does not leave the others waiting.
void run_threads(std::vector<std::shared_ptr<Transport>> transports, const RankBody& body);

/// One test body for every transport, device and rank count. Skips when the device or NCCL is missing.
class RanksTest : public testing::TestWithParam<RanksSetup> {
 protected:
  void SetUp() override;

  [[nodiscard]] static int ranks() { return GetParam().ranks; }
  [[nodiscard]] static Device device() { return GetParam().device; }

  /// Runs `body` on every rank, with a non-blocking stream. The ranks may be threads or processes, so they
  /// can share results only through the transport. It may serve later tests too: leave it usable.
  static void on_ranks(const RankBody& body) { launcher().run(GetParam(), body); }
};

#define GRADWIRE_ON_ALL_TRANSPORTS(Suite)                                                   \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(gradwire::test::launcher().setups), \
                           testing::PrintToStringParamName())

}  // namespace gradwire::test
