#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/watchdog.hpp"

namespace gradwire::cli {

/// The ranks that run one command: those of mpirun, or this process alone. It starts and ends MPI.
///
/// A rank that fails brings its error to the others' next collective call on the Job, which throws. Each
/// distinct error is then printed once. If the others do not come within a few seconds, the rank prints its
/// error itself and aborts them. Every wait ends at the timeout, those of MPI's start and end too.
class Job {
 public:
  /// Throws if a launcher has started several processes, and MPI takes this one for the whole job.
  explicit Job(Seconds timeout = default_timeout);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Whether mpirun, srun or the like started this process.
  [[nodiscard]] static bool launched();

  /// This process's place among those of its host, where the launcher tells it before MPI starts.
  [[nodiscard]] static std::optional<int> announced_local_rank();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }

  /// The ranks on this rank's host, itself included, in order.
  [[nodiscard]] const std::vector<int>& host_ranks() const { return host_ranks_; }

  /// How many CPU threads this rank should use: OMP_NUM_THREADS, or else its share of the host's cores.
  [[nodiscard]] int threads() const { return threads_; }

  /// Whether this rank has less than a core to itself.
  [[nodiscard]] bool crowded() const { return crowded_; }

  /// Collective. Call it after work that can fail on some ranks only, such as opening files.
  void meet();

  /// Collective. Every rank's text, in rank order. For short texts.
  [[nodiscard]] std::vector<std::string> gather(std::string_view text);

  /// Collective. Whether any rank passes true.
  [[nodiscard]] bool any(bool mine);

  /// Collective. Unless all ranks give the same value, all throw an error that names ranks and values.
  void require_same(std::string_view what, std::string_view value);

  /// Collective, in place. Sums over ranks through MPI, apart from any transport and its counts.
  void sum(std::span<double> values);

  /// Writes a line to stderr on rank 0, unless the text is empty.
  void note(std::string_view text) const;

  /// Keeps an object alive until the job has succeeded. A failing rank thus never runs a destructor that
  /// waits for its peers.
  void keep(std::shared_ptr<void> object);

  /// Hold it during a step. A transport checks its deadline between MPI calls, and a peer that freezes at the
  /// wrong moment can block one of those; this ends the process a few seconds after the timeout.
  [[nodiscard]] Watchdog::Deadline guard_step();

  /// Ends the whole job because of this rank's error, or of the peer's error that a call has thrown.
  [[noreturn]] void fail(std::string_view error, int exit_status);

  /// Like fail, for an error that says that a peer is lost: it is printed at once.
  [[noreturn]] void abandon(std::string_view error);

 private:
  class Channel;

  Seconds timeout_;
  std::string stuck_;
  Watchdog watchdog_;
  std::unique_ptr<Channel> channel_;
  int rank_ = 0;
  int ranks_ = 1;
  int threads_ = 1;
  bool crowded_ = false;
  std::vector<int> host_ranks_;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace gradwire::cli
