#include "cli/job.hpp"

#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <numeric>
#include <thread>
#include <utility>

#include "cli/environment.hpp"
#include "cli/host.hpp"
#include "cli/signals.hpp"
#include "core/rank_groups.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli {
namespace {

constexpr std::string_view lost_peer_advice = "; a peer is dead, frozen, cut off or slower than --timeout";

/// How long a failed rank waits for the others before it aborts them.
constexpr Seconds failure_grace{5};
/// For MPI_Abort and MPI_Finalize after a failure. Both wait for the launcher, which may be cut off.
constexpr Seconds exit_limit{3};

/// Empty unless a launcher started this process.
std::string launcher_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (std::string rank = environment(name); !rank.empty()) return rank;
  }
  return "";
}

/// A variable that holds a whole number, and its value.
struct Count {
  const char* variable;
  int value;
};

std::optional<Count> first_count(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    const std::string text = environment(variable);
    int value = -1;
    std::from_chars(text.data(), text.data() + text.size(), value);
    if (value >= 0) return Count{variable, value};
  }
  return std::nullopt;
}

/// How many processes the nearest launcher started. One that runs inside another inherits its variables.
std::optional<Count> announced_ranks() {
  if (const auto count = first_count({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"})) return count;
  // Batch scripts export WORLD_SIZE for the ranks that they are yet to start.
  if (const auto count = first_count({"WORLD_SIZE"}); count && first_count({"RANK"})) return count;
  // What is typed at the prompt of srun --pty runs once. A batch script has SLURM_NTASKS, but is no step.
  return environment("SLURM_PTY_PORT").empty() ? first_count({"SLURM_STEP_NUM_TASKS"}) : std::nullopt;
}

std::string lateness(int rank, Seconds timeout, std::string_view where) {
  return fmt::format("rank {}: waited {} s for its peers {}{}", rank, timeout.count(), where,
                     lost_peer_advice);
}

std::vector<int> ranks_on_this_host(int rank) {
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
  int size = 0;
  MPI_Comm_size(host, &size);
  std::vector<int> ranks(static_cast<std::size_t>(size));
  MPI_Allgather(&rank, 1, MPI_INT, ranks.data(), 1, MPI_INT, host);
  MPI_Comm_free(&host);
  return ranks;
}

}  // namespace

/// The job's own communicator. MPI's default handler stays on it: an MPI error ends the job.
class Job::Channel {
 public:
  Channel(int rank, int ranks, Seconds timeout, Watchdog& watchdog)
      : rank_(rank),
        ranks_(static_cast<std::size_t>(ranks)),
        timeout_(timeout),
        watchdog_(watchdog),
        late_(lateness(rank, timeout, "at a meeting of all ranks")) {
    MPI_Comm_dup(MPI_COMM_WORLD, &comm_);
  }

  /// Every rank's text. If a rank brings an exit status other than 0, its text is an error, and the
  /// others throw.
  std::vector<std::string> exchange(std::string_view text, int exit_status) {
    struct Header {
      int exit_status;
      int length;
    };
    const Header mine{exit_status, static_cast<int>(text.size())};
    std::vector<Header> headers(ranks_);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgather(&mine, 2, MPI_INT, headers.data(), 2, MPI_INT, comm_, &request);
    if (exit_status == 0) {
      wait(request);
    } else {
      wait(request, std::min(failure_grace, timeout_), fmt::format("rank {}: {}", rank_, text), exit_status);
    }

    std::vector<int> lengths(ranks_);
    std::ranges::transform(headers, lengths.begin(), &Header::length);
    std::vector<std::string> texts = gather_texts(text, lengths);
    const int worst = std::ranges::max(headers, {}, &Header::exit_status).exit_status;
    if (worst == 0) return texts;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      if (headers[rank].exit_status == 0) texts[rank].clear();
    }
    errors_ = std::move(texts);
    exit_status_ = worst;
    if (exit_status != 0) return {};
    throw Error(ErrorCode::transport, "another rank failed");
  }

  [[noreturn]] void fail(std::string_view error, int exit_status) {
    if (exit_status_ == 0) exchange(error, exit_status);
    on_sigterm(OnSigterm::end_quietly);
    if (rank_ == 0) {
      for (const auto& [text, ranks] : group_ranks(errors_)) {
        if (!text.empty()) write_line(ranks.size() == ranks_ ? text : name_ranks(ranks) + ": " + text);
      }
    }
    // A transport that timed out may have left requests on which MPI_Finalize would wait for ever.
    const Watchdog::Deadline deadline(watchdog_, exit_limit, "", exit_status_);
    MPI_Finalize();
    std::_Exit(exit_status_);
  }

  [[noreturn]] void abort(std::string_view last_words, int exit_status) const {
    const Watchdog::Deadline deadline(watchdog_, report_grace + exit_limit, "", exit_status);
    on_sigterm(OnSigterm::end_quietly);
    write_line(last_words);
    let_survivors_report();
    MPI_Abort(MPI_COMM_WORLD, exit_status);
    std::_Exit(exit_status);
  }

  /// Whether all ranks know of a failure.
  [[nodiscard]] bool failed() const { return exit_status_ != 0; }

  void sum(std::span<double> values) {
    constexpr std::size_t chunk = std::size_t{1} << 24;
    for (std::size_t done = 0; done < values.size(); done += chunk) {
      const auto count = static_cast<int>(std::min(chunk, values.size() - done));
      MPI_Request request = MPI_REQUEST_NULL;
      MPI_Iallreduce(MPI_IN_PLACE, &values[done], count, MPI_DOUBLE, MPI_SUM, comm_, &request);
      wait(request);
    }
  }

 private:
  void wait(MPI_Request& request) const { wait(request, timeout_, late_, EXIT_FAILURE); }

  /// A collective cannot be cancelled, and its buffers stay in use, so one that is late ends the job here.
  void wait(MPI_Request& request, Seconds limit, std::string_view last_words, int exit_status) const {
    constexpr Seconds eager{0.02};
    const Watchdog::Deadline if_mpi_blocks(watchdog_, limit + exit_limit, last_words, exit_status);
    const auto start = std::chrono::steady_clock::now();
    for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
      const Seconds waited = std::chrono::steady_clock::now() - start;
      if (waited > limit) abort(last_words, exit_status);
      if (waited < eager) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

  std::vector<std::string> gather_texts(std::string_view text, const std::vector<int>& lengths) {
    std::vector<int> offsets(ranks_);
    std::exclusive_scan(lengths.begin(), lengths.end(), offsets.begin(), 0);
    std::string joined(static_cast<std::size_t>(offsets.back() + lengths.back()), '\0');
    std::vector<std::string> texts(ranks_);
    if (joined.empty()) return texts;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgatherv(text.data(), static_cast<int>(text.size()), MPI_CHAR, joined.data(), lengths.data(),
                    offsets.data(), MPI_CHAR, comm_, &request);
    wait(request);
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      texts[rank].assign(joined, static_cast<std::size_t>(offsets[rank]),
                         static_cast<std::size_t>(lengths[rank]));
    }
    return texts;
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_;
  std::size_t ranks_;
  Seconds timeout_;
  Watchdog& watchdog_;
  std::string late_;
  std::vector<std::string> errors_;  ///< By rank, once a failure is known to all.
  int exit_status_ = 0;
};

bool Job::launched() { return !launcher_rank().empty(); }

std::optional<int> Job::announced_local_rank() {
  const auto rank = first_count({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"});
  return launched() && rank ? std::optional(rank->value) : std::nullopt;
}

Job::Job(Seconds timeout) : timeout_(timeout) {
  // Containers often forbid the reads across processes that Open MPI uses for large messages on one host.
  default_environment("OMPI_MCA_btl_vader_single_copy_mechanism", "none");
  if (!launched()) {
    // Open MPI would start a daemon that needs ssh to be installed.
    default_environment("OMPI_MCA_ess_singleton_isolated", "1");
    // All of a user's lone ranks would share one folder, and one that ends removes it under one that starts.
    default_environment("OMPI_MCA_orte_create_session_dirs", "0");
  }

  const std::optional<Count> expected = announced_ranks();  // MPI's start sets some of the variables.
  const std::string announced = launcher_rank();
  std::from_chars(announced.data(), announced.data() + announced.size(), rank_);
  handle_sigterm(rank_);
  const std::string late = lateness(rank_, timeout, "to start");
  const Watchdog::Deadline deadline(watchdog_, timeout, late, EXIT_FAILURE);

  // A Sharer calls MPI from its own thread between start and wait, and says so if MPI cannot allow that.
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
  // MPI starts as a lone rank where it finds no launcher that it can talk to.
  if (ranks_ == 1 && expected && expected->value > 1) {
    MPI_Finalize();
    throw Error(
        ErrorCode::mismatch,
        fmt::format("{} is {}, but MPI started this process alone, so the launcher does not suit the MPI "
                    "library; use that library's mpirun, or srun --mpi=pmix for Open MPI. To run one "
                    "rank on purpose, use mpirun -np 1",
                    expected->variable, expected->value));
  }
  stuck_ = lateness(rank_, timeout, "in a step");
  channel_ = std::make_unique<Channel>(rank_, ranks_, timeout, watchdog_);
  host_ranks_ = ranks_on_this_host(rank_);

  const std::string mine = allowed_cpus();
  const std::vector<std::string> all = gather(mine);
  std::vector<std::string> host(host_ranks_.size());
  std::ranges::transform(host_ranks_, host.begin(),
                         [&](int rank) { return all[static_cast<std::size_t>(rank)]; });
  const int cores = core_share(mine, host);
  threads_ = threads_for(cores);
  crowded_ = cores == 0 && host.size() > 1;
}

Job::~Job() {
  const std::string late = lateness(rank_, timeout_, "to exit");
  const Watchdog::Deadline deadline(watchdog_, timeout_, late, EXIT_FAILURE);
  kept_.clear();
  MPI_Finalize();
}

void Job::meet() { channel_->exchange("", 0); }

std::vector<std::string> Job::gather(std::string_view text) { return channel_->exchange(text, 0); }

bool Job::any(bool mine) {
  return std::ranges::any_of(gather(mine ? "1" : ""), [](const std::string& text) { return !text.empty(); });
}

void Job::require_same(std::string_view what, std::string_view value) {
  const auto groups = group_ranks(gather(value.empty() ? "nothing" : value));
  if (groups.size() == 1) return;
  throw Error(ErrorCode::mismatch, fmt::format("ranks disagree on {}: {}", what, describe_groups(groups)));
}

void Job::sum(std::span<double> values) {
  meet();
  channel_->sum(values);
}

void Job::note(std::string_view text) const {
  if (rank_ == 0) write_line(text);
}

void Job::keep(std::shared_ptr<void> object) { kept_.push_back(std::move(object)); }

Watchdog::Deadline Job::guard_step() { return {watchdog_, timeout_ + exit_limit, stuck_, EXIT_FAILURE}; }

void Job::fail(std::string_view error, int exit_status) { channel_->fail(error, exit_status); }

void Job::abandon(std::string_view error) {
  if (channel_->failed()) channel_->fail(error, EXIT_FAILURE);
  channel_->abort(fmt::format("rank {}: {}{}", rank_, error, lost_peer_advice), EXIT_FAILURE);
}

}  // namespace gradwire::cli
