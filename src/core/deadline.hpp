#pragma once

#include <chrono>
#include <thread>

#include "gradwire/device.hpp"

namespace gradwire {

/// Calls `done` until it returns true. Returns false if `timeout` passes first. Short waits only yield, to
/// keep latency low; long ones sleep, to leave the core to whoever is being waited for.
template <class Done>
[[nodiscard]] bool poll_until(Seconds timeout, Done done) {
  constexpr Seconds eager{0.02};
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited > timeout) return false;
    if (waited < eager) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  return true;
}

}  // namespace gradwire
