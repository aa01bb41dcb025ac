#include "cli/bench/exchange_rows.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>
#include <vector>

namespace gradwire::cli::bench {
namespace {

/// Residuals and step sizes take some steps to settle. Without them, one call connects and touches memory.
constexpr int calls_to_settle = 10;
constexpr int checked_calls = 3;
constexpr int most_timed_calls = 21;
constexpr double ms_to_spend = 500;

/// What one rank saw of one call.
struct Call {
  double ms = 0;
  double encode_ms = 0;
  double transfer_ms = 0;
  double decode_ms = 0;
  std::int64_t bytes_sent = 0;
  std::int64_t in_node_bytes = 0;

  [[nodiscard]] Call joined(const Call& other) const {
    return {std::max(ms, other.ms),
            encode_ms + other.encode_ms,
            transfer_ms + other.transfer_ms,
            decode_ms + other.decode_ms,
            std::max(bytes_sent, other.bytes_sent),
            std::max(in_node_bytes, other.in_node_bytes)};
  }
};

template <class T>
std::vector<T> gather(Job& job, const T& mine) {
  std::vector<T> all;
  for (const std::string& bytes : job.gather({reinterpret_cast<const char*>(&mine), sizeof mine})) {
    std::memcpy(static_cast<void*>(&all.emplace_back()), bytes.data(), sizeof mine);
  }
  return all;
}

/// Sorts the calls by `field`.
double median(std::vector<Call>& calls, double Call::* field) {
  std::ranges::sort(calls, {}, field);
  return (calls[calls.size() / 2].*field + calls[(calls.size() - 1) / 2].*field) / 2;
}

class Trial {
 public:
  Trial(Job& job, Machine& machine, const Gradients& gradients, Contender& contender, std::int64_t elements)
      : job_(job),
        machine_(machine),
        gradients_(gradients),
        contender_(contender),
        gradient_(machine.device(), contender.promise().dtype, elements),
        row_{.elements = elements} {}

  ExchangeRow run(std::optional<std::int64_t> timed_calls) {
    while (is_changing()) call(false);
    double ms = 0;
    for (int left = contender_.residual() ? calls_to_settle : 1; left > 0; --left) ms = call(false).ms;
    row_.exchange = contender_.name();
    row_.promise = contender_.promise();
    if (const Route* route = contender_.route(); route != nullptr) {
      row_.route = *route;
      row_.budget = *contender_.budget();
    }
    row_.timed_calls = timed_calls.value_or(
        static_cast<std::int64_t>(std::clamp<double>(ms_to_spend / ms, checked_calls, most_timed_calls)));
    std::vector<Call> calls;
    for (std::int64_t left = row_.timed_calls; left > 0; --left) calls.push_back(call(left <= checked_calls));

    row_.bytes_sent = calls.back().bytes_sent;
    row_.in_node_bytes = calls.back().in_node_bytes;
    row_.encode_ms = median(calls, &Call::encode_ms) / job_.ranks();
    row_.transfer_ms = median(calls, &Call::transfer_ms) / job_.ranks();
    row_.decode_ms = median(calls, &Call::decode_ms) / job_.ranks();
    row_.ms = median(calls, &Call::ms);
    row_.min_ms = calls.front().ms;
    row_.max_ms = calls.back().ms;
    return row_;
  }

 private:
  /// Whether a Sharer is still choosing its budget, or draining its residual into dense steps.
  [[nodiscard]] bool is_changing() const {
    const Budget* budget = contender_.budget();
    return budget != nullptr && (budget->measuring || (budget->bits == dense_bits && !budget->resting));
  }

  /// Each rank has a new gradient for each call.
  Call call(bool checked) {
    const View gradient = gradient_.view();
    gradients_.write((row_.calls++ * job_.ranks()) + job_.rank(), gradient);
    synchronize(machine_.device(), machine_.stream());
    Account account;
    if (checked) account = {.gradient = machine_.digest(gradient, 0), .owed_before = owed()};

    const SharerStats before = stats_;
    const Call mine = timed_exchange();
    Call all;
    for (const Call& of_rank : gather(job_, mine)) all = all.joined(of_rank);
    row_.total_bytes_sent += all.bytes_sent;
    if (!checked) return all;

    const Shard part = contender_.shard().value_or(Shard{0, gradient.size});
    account.result = machine_.digest(gradient.slice(part.first, part.elements), part.first);
    account.owed_after = owed();
    account.dropped_squares = std::pow(stats_.codec.dropped_norm, 2) - std::pow(before.codec.dropped_norm, 2);
    const std::vector<Account> accounts = gather(job_, account);
    row_.residual_ratio = residual_ratio(accounts);
    if (row_.fault.empty()) row_.fault = find_fault(accounts, row_.promise);
    return all;
  }

  /// Ranks meet on both sides, so that one's untimed work never takes a shared core or GPU from another's
  /// call.
  Call timed_exchange() {
    job_.meet();
    const Seconds taken = [&] {
      const Watchdog::Deadline deadline = job_.guard_step();
      const auto start = std::chrono::steady_clock::now();
      contender_.exchange(gradient_.view(), machine_.stream());
      return std::chrono::steady_clock::now() - start;
    }();
    job_.meet();
    const SharerStats before = std::exchange(stats_, contender_.stats(machine_.stream()));
    return {1e3 * taken.count(),
            1e3 * (stats_.encode_seconds - before.encode_seconds),
            1e3 * (stats_.exchange_seconds - before.exchange_seconds),
            1e3 * (stats_.decode_seconds - before.decode_seconds),
            stats_.bytes_sent - before.bytes_sent,
            stats_.in_node_bytes - before.in_node_bytes};
  }

  Digest owed() {
    const std::optional<ConstView> residual = contender_.residual();
    return residual ? machine_.digest(*residual, 0) : Digest{};
  }

  Job& job_;
  Machine& machine_;
  const Gradients& gradients_;
  Contender& contender_;
  Buffer gradient_;
  ExchangeRow row_;
  SharerStats stats_;
};

}  // namespace

ExchangeRow measure_exchange(Job& job, Machine& machine, const Gradients& gradients, Contender& contender,
                             std::int64_t elements, std::optional<std::int64_t> timed_calls) {
  return Trial(job, machine, gradients, contender, elements).run(timed_calls);
}

}  // namespace gradwire::cli::bench
