#include "cli/signals.hpp"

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
  std::atomic<int> received = 0;
  std::array<char, 128> ending{};
  std::array<char, 128> going_on{};
  std::array<char, 128> interrupted{};
};

constinit Shared shared;

extern "C" void react_to_sigterm(int /*signal*/) {
  const int error_number = errno;
  const OnSigterm action = shared.action;
  const bool again = shared.received.exchange(SIGTERM) == SIGTERM;
  if (action == OnSigterm::go_on) {
    if (!again) write_line(shared.going_on.data());
  } else {
    if (action == OnSigterm::explain_and_end) write_line(shared.ending.data());
    let_survivors_report();
    std::_Exit(status_after(SIGTERM));
  }
  errno = error_number;
}

extern "C" void react_to_sigint(int /*signal*/) {
  const int error_number = errno;
  int none = 0;
  shared.received.compare_exchange_strong(none, SIGINT);
  write_line(shared.interrupted.data());
  errno = error_number;
}

/// A shell has its background jobs ignore SIGINT, and that stays.
void catch_first_sigint(bool wanted) {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == SIG_IGN) return;
  action.sa_handler = wanted ? react_to_sigint : SIG_DFL;
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

void handle_sigterm(int rank) {
  fmt::format_to_n(shared.ending.data(), shared.ending.size() - 1,
                   "rank {}: ended by SIGTERM: a peer has died or failed, or the job was cancelled", rank);
  fmt::format_to_n(shared.going_on.data(), shared.going_on.size() - 1,
                   "rank {}: got SIGTERM, and will save and stop unless a peer has died", rank);
  fmt::format_to_n(shared.interrupted.data(), shared.interrupted.size() - 1,
                   "rank {}: got SIGINT, and will save and stop; a second one ends it at once", rank);
  struct sigaction action{};
  action.sa_handler = react_to_sigterm;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

void on_sigterm(OnSigterm action) {
  shared.action = action;
  catch_first_sigint(action == OnSigterm::go_on);
}

int stop_signal() { return shared.received; }

}  // namespace gradwire::cli
