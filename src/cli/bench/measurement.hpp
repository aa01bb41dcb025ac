#pragma once

#include <future>
#include <optional>
#include <string>

#include "cli/bench/machine.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::cli::bench {

/// What inspecting one message shows. Bits are per element, and the rest are shares.
struct Contents {
  double used_bits = 0;
  double entropy_bits = 0;
  double sent = 0;
  std::optional<double> slot_fill;
  std::optional<double> deferred;
};

/// One row of `bench codec`.
struct Measurement {
  std::string codec;
  std::string op;
  std::string data;
  std::string layout = "flat";
  DType dtype = DType::float32;
  std::int64_t elements = 0;
  std::optional<double> budget;
  int messages = 1;
  double ms = 0;
  double floor_ms = 0;
  bool result_right = false;
  /// It describes the message that was encoded last, or the first that was decoded. Nothing if it is not
  /// right.
  std::shared_future<std::optional<Contents>> contents;

  /// Waits for the contents.
  [[nodiscard]] bool verified() const { return result_right && contents.get().has_value(); }
};

/// The median of 21 calls after a warm-up, or of 5 where `elements` make a call slow.
[[nodiscard]] double median_ms(Machine& machine, std::int64_t elements, const Machine::Prepare& prepare,
                               const Machine::Work& work);

/// The floors. Both overwrite their first view.
[[nodiscard]] double add_ms(Machine& machine, View sums, ConstView gradient);
[[nodiscard]] double fill_ms(Machine& machine, View target);

/// What `check` returns, or false if it throws because a message is wrong.
[[nodiscard]] bool holds(const std::function<bool()>& check);

/// Starts to inspect a message, which is slow: beside a GPU's work, but only after the CPU's has been timed.
/// `inspect` is given a copy in host memory, and fills in the contents.
[[nodiscard]] std::shared_future<std::optional<Contents>> inspect_later(
    Machine& machine, ConstView message, std::function<bool(ConstView, Contents&)> inspect);

/// The bits that it takes to say which `part` of `whole` things are meant.
[[nodiscard]] double choice_bits(double part, double whole);

}  // namespace gradwire::cli::bench
