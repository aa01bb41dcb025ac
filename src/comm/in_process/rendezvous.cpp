#include "comm/in_process/rendezvous.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "core/rank_groups.hpp"

namespace gradwire::comm {

void Rendezvous::arrive(int rank, Call call) {
  std::unique_lock lock(mutex_);
  throw_if_failed();
  calls_[static_cast<std::size_t>(rank)] = call;
  const std::uint64_t before = begun_;
  if (++present_ == calls_.size()) begin_if_calls_agree();
  if (!changed_.wait_for(lock, timeout_, [&] { return begun_ != before || failure_; })) {
    record(ErrorCode::timeout, concat(call.name, " waited ", timeout_.count(), " s for ", absent_ranks()));
  }
  if (begun_ == before) throw_if_failed();
}

void Rendezvous::spoil(int rank, const Error& error) {
  const std::scoped_lock lock(mutex_);
  spoiled_ = true;
  record(error.code(), concat("rank ", rank, ": ", error.what()));
}

void Rendezvous::leave() {
  std::unique_lock lock(mutex_);
  const std::uint64_t before = ended_;
  if (--present_ == 0) {
    std::ranges::fill(calls_, Call{});
    ++ended_;
    changed_.notify_all();
  }
  // Every rank is inside its work, whose own waits have deadlines.
  changed_.wait(lock, [&] { return ended_ != before; });
  if (spoiled_) throw_if_failed();
}

void Rendezvous::cancel(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  record(ErrorCode::transport, reason);
}

void Rendezvous::record(ErrorCode code, const std::string& text) {
  if (!failure_) failure_.emplace(code, text);
  changed_.notify_all();
}

void Rendezvous::begin_if_calls_agree() {
  if (const std::string text = disagreement(); !text.empty()) {
    record(ErrorCode::mismatch, text);
  } else {
    ++begun_;
    changed_.notify_all();
  }
}

std::string Rendezvous::disagreement() const {
  const Call& first = calls_.front();
  const auto other = std::ranges::find_if(
      calls_, [&](const Call& call) { return call.name != first.name || call.data.size != first.data.size; });
  if (other != calls_.end()) {
    return concat("rank 0 called ", first.name, " with ", first.data.bytes(), " bytes, but rank ",
                  other - calls_.begin(), " called ", other->name, " with ", other->data.bytes(), " bytes");
  }
  for (std::size_t to = 0; to < first.received.size(); ++to) {
    for (std::size_t from = 0; from < calls_.size(); ++from) {
      const std::int64_t expected = calls_[to].received[from].size;
      const std::int64_t offered = calls_[from].sent[to].size;
      if (expected != offered) {
        return concat("rank ", to, " expected ", expected, " bytes from rank ", from, " in ", first.name,
                      ", which sent ", offered);
      }
    }
  }
  return {};
}

std::string Rendezvous::absent_ranks() const {
  std::vector<int> absent;
  for (std::size_t rank = 0; rank < calls_.size(); ++rank) {
    if (calls_[rank].name.empty()) absent.push_back(static_cast<int>(rank));
  }
  return list_ranks(std::move(absent));
}

void Rendezvous::throw_if_failed() const {
  // Copies of an exception share their text, so each thread gets a new one.
  if (failure_) throw Error(failure_->code(), failure_->what());
}

}  // namespace gradwire::comm
