#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/error.hpp"
#include "gradwire/view.hpp"

namespace gradwire::comm {

/// Where the threads of an in-process transport show each other their data, one collective after another.
class Rendezvous {
 public:
  struct Call {
    std::string_view name;  ///< Empty while the rank is absent.
    View data{};
    std::span<const ConstView> sent{};  ///< These two only in all_to_all.
    std::span<const View> received{};
  };

  Rendezvous(int ranks, Seconds timeout) : timeout_(timeout), calls_(static_cast<std::size_t>(ranks)) {}

  /// Waits until all ranks have made the same call, runs `work`, and waits until all have run theirs. So no
  /// rank returns or throws while another touches its data. If one throws, all do.
  template <class Work>
  void attend(int rank, const Call& call, Work work) {
    arrive(rank, call);
    try {
      work();
    } catch (const Error& error) {
      spoil(rank, error);
    }
    leave();
  }

  /// What `rank` brought. Only for use inside `work`.
  [[nodiscard]] View data_of(int rank) const { return calls_[static_cast<std::size_t>(rank)].data; }
  [[nodiscard]] ConstView sent(int from, int to) const { return calls_[from].sent[to]; }

  /// Fails every collective that has not begun. The first reason stands.
  void cancel(const std::string& reason);

 private:
  void arrive(int rank, Call call);
  void spoil(int rank, const Error& error);
  void leave();

  // These need the lock.
  void record(ErrorCode code, const std::string& text);
  void begin_if_calls_agree();
  /// Empty if the calls fit together.
  [[nodiscard]] std::string disagreement() const;
  [[nodiscard]] std::string absent_ranks() const;
  void throw_if_failed() const;

  Seconds timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Call> calls_;
  std::size_t present_ = 0;
  std::uint64_t begun_ = 0;
  std::uint64_t ended_ = 0;
  bool spoiled_ = false;
  std::optional<Error> failure_;
};

}  // namespace gradwire::comm
