#include "cli/sigterm.hpp"

#include <fmt/core.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "cli/watchdog.hpp"

namespace gradwire::cli {
namespace {

/// Has no destructor, so that a signal during exit still finds it.
struct Shared {
  std::atomic<OnSigterm> action = OnSigterm::explain_and_end;
  std::atomic<bool> received = false;
  std::array<char, 128> ending{};
  std::array<char, 128> going_on{};
};

constinit Shared shared;

extern "C" void react_to_sigterm(int /*signal*/) {
  const int error_number = errno;
  const OnSigterm action = shared.action;
  const bool again = shared.received.exchange(true);
  if (action == OnSigterm::go_on) {
    if (!again) write_line(shared.going_on.data());
  } else {
    if (action == OnSigterm::explain_and_end) write_line(shared.ending.data());
    let_survivors_report();
    std::_Exit(sigterm_status);
  }
  errno = error_number;
}

}  // namespace

void handle_sigterm(int rank) {
  fmt::format_to_n(shared.ending.data(), shared.ending.size() - 1,
                   "rank {}: ended by SIGTERM: a peer has died or failed, or the job was cancelled", rank);
  fmt::format_to_n(shared.going_on.data(), shared.going_on.size() - 1,
                   "rank {}: got SIGTERM, and will save and stop unless a peer has died", rank);
  struct sigaction action{};
  action.sa_handler = react_to_sigterm;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

void on_sigterm(OnSigterm action) { shared.action = action; }

bool got_sigterm() { return shared.received; }

}  // namespace gradwire::cli
