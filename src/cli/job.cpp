#include "cli/job.hpp"

#include <fmt/core.h>
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>
#include <utility>

#include "cli/cores.hpp"
#include "cli/environment.hpp"
#include "cli/rank_groups.hpp"
#include "gradwire/device.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli {
namespace {

/// How long a failed rank waits for the others before it aborts them.
constexpr Seconds failure_grace{5};
constexpr unsigned finalize_limit_seconds = 20;

void write_line(std::string_view text) {
  const std::string line = fmt::format("gradwire: {}\n", text);
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

/// A collective cannot be cancelled, and its buffers stay in use, so one that is late ends the job here.
/// `last_words` is the line to print then.
void wait_or_abort(MPI_Request& request, Seconds timeout, std::string_view last_words, int exit_status) {
  constexpr Seconds eager{0.02};
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    const Seconds waited = std::chrono::steady_clock::now() - start;
    if (waited > timeout) {
      write_line(last_words);
      MPI_Abort(MPI_COMM_WORLD, exit_status);
    }
    if (waited < eager) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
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
  Channel(int rank, int size)
      : rank_(rank),
        size_(static_cast<std::size_t>(size)),
        late_(fmt::format("rank {}: a peer did not answer in {} s", rank, default_timeout.count())) {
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
    std::vector<Header> headers(size_);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgather(&mine, 2, MPI_INT, headers.data(), 2, MPI_INT, comm_, &request);
    if (exit_status == 0) {
      wait(request);
    } else {
      wait_or_abort(request, failure_grace, fmt::format("rank {}: {}", rank_, text), exit_status);
    }

    std::vector<int> lengths(size_);
    std::ranges::transform(headers, lengths.begin(), &Header::length);
    std::vector<std::string> texts = gather_texts(text, lengths);
    const int worst = std::ranges::max(headers, {}, &Header::exit_status).exit_status;
    if (worst == 0) return texts;
    for (std::size_t rank = 0; rank < size_; ++rank) {
      if (headers[rank].exit_status == 0) texts[rank].clear();
    }
    errors_ = std::move(texts);
    exit_status_ = worst;
    if (exit_status != 0) return {};
    throw Error(ErrorCode::transport, "another rank failed");
  }

  [[noreturn]] void fail(std::string_view error, int exit_status) {
    if (exit_status_ == 0) exchange(error, exit_status);
    if (rank_ == 0) {
      for (const RankGroup& group : group_ranks(errors_)) {
        write_line(group.ranks.size() == size_ ? group.text : group.label() + ": " + group.text);
      }
    }
    // A transport that timed out may have left requests on which MPI_Finalize would wait for ever.
    alarm(finalize_limit_seconds);
    MPI_Finalize();
    std::_Exit(exit_status_);
  }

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
  void wait(MPI_Request& request) const { wait_or_abort(request, default_timeout, late_, EXIT_FAILURE); }

  std::vector<std::string> gather_texts(std::string_view text, const std::vector<int>& lengths) {
    std::vector<int> offsets(size_);
    std::exclusive_scan(lengths.begin(), lengths.end(), offsets.begin(), 0);
    std::string joined(static_cast<std::size_t>(offsets.back() + lengths.back()), '\0');
    std::vector<std::string> texts(size_);
    if (joined.empty()) return texts;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgatherv(text.data(), static_cast<int>(text.size()), MPI_CHAR, joined.data(), lengths.data(),
                    offsets.data(), MPI_CHAR, comm_, &request);
    wait(request);
    for (std::size_t rank = 0; rank < size_; ++rank) {
      texts[rank].assign(joined, static_cast<std::size_t>(offsets[rank]),
                         static_cast<std::size_t>(lengths[rank]));
    }
    return texts;
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_;
  std::size_t size_;
  std::string late_;
  std::vector<std::string> errors_;  ///< By rank, once a failure is known to all.
  int exit_status_ = 0;
};

bool Job::launched() {
  return !(environment("OMPI_COMM_WORLD_RANK") + environment("PMIX_RANK") + environment("PMI_RANK")).empty();
}

Job::Job() {
  // Containers often forbid the reads across processes that Open MPI uses for large messages on one host.
  default_environment("OMPI_MCA_btl_vader_single_copy_mechanism", "none");
  // Alone, Open MPI would start a daemon that needs ssh to be installed.
  if (!launched()) default_environment("OMPI_MCA_ess_singleton_isolated", "1");

  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  channel_ = std::make_unique<Channel>(rank_, size_);
  host_ranks_ = ranks_on_this_host(rank_);

  const std::string mine = allowed_cpus();
  const std::vector<std::string> all = gather(mine);
  std::vector<std::string> host(host_ranks_.size());
  std::ranges::transform(host_ranks_, host.begin(),
                         [&](int rank) { return all[static_cast<std::size_t>(rank)]; });
  threads_ = thread_share(mine, host);
}

Job::~Job() {
  kept_.clear();
  MPI_Finalize();
}

void Job::meet() { channel_->exchange("", 0); }

std::vector<std::string> Job::gather(std::string_view text) { return channel_->exchange(text, 0); }

void Job::require_same(std::string_view what, std::string_view value) {
  const std::vector<RankGroup> groups = group_ranks(gather(value.empty() ? "nothing" : value));
  if (groups.size() == 1) return;
  std::string values;
  for (const RankGroup& group : groups) {
    values += fmt::format("{}{} on {}", values.empty() ? "" : "; ", group.text, group.label());
  }
  throw Error(ErrorCode::mismatch, fmt::format("ranks disagree on {}: {}", what, values));
}

void Job::sum(std::span<double> values) {
  meet();
  channel_->sum(values);
}

void Job::note(std::string_view text) const {
  if (rank_ == 0) write_line(text);
}

void Job::keep(std::shared_ptr<void> object) { kept_.push_back(std::move(object)); }

void Job::fail(std::string_view error, int exit_status) { channel_->fail(error, exit_status); }

}  // namespace gradwire::cli
