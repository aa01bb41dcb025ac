#include "comm/mpi/chunked_exchange.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "comm/leak.hpp"
#include "comm/mpi/leftovers.hpp"
#include "core/fail.hpp"
#include "core/rank_groups.hpp"
#include "core/streams.hpp"

namespace gradwire::comm {
namespace {

/// With many peers, their messages fill the wire together.
int channels_per_message(int ranks) { return std::clamp(32 / std::max(ranks - 1, 1), 2, 16); }

/// A fast link has news before the first sleep. On a slow one the sockets' buffers outlast a sleep, and the
/// core goes to the computation or to another rank. Sleeping adds about a sixteenth to a wait.
void pause_after(Seconds quiet) {
  constexpr Seconds eager{500e-6};
  constexpr Seconds longest_sleep{1e-3};
  if (quiet < eager) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min(quiet / 16, longest_sleep));
  }
}

}  // namespace

ChunkedExchange::ChunkedExchange(const MpiCommunicator& comm, Device device, Pieces pieces, Seconds timeout)
    : comm_(comm),
      device_(device),
      piece_bytes_(pieces.bytes),
      channels_per_message_(channels_per_message(comm.ranks())),
      timeout_(timeout),
      room_on_gpu_(pieces.on_gpu),
      requests_(2 * static_cast<std::size_t>(comm.ranks() - 1) * channels_per_message_, MPI_REQUEST_NULL),
      completed_(requests_.size()),
      statuses_(requests_.size()) {
  channels_.reserve(requests_.size());
}

void ChunkedExchange::reserve(std::size_t bytes) {
  const std::size_t most = requests_.size() * static_cast<std::size_t>(piece_bytes_);
  const auto room = static_cast<std::int64_t>(std::min(bytes, most));
  if (room <= room_.size()) return;
  room_ = room_on_gpu_ ? Buffer(device_, DType::uint8, room) : Buffer::on_host(device_, DType::uint8, room);
}

void ChunkedExchange::abandon(bool gpu_is_stuck) {
  for (std::size_t index = 0; index < channels_.size(); ++index) {
    if (!channels_[index].sends() && requests_[index] != MPI_REQUEST_NULL) MPI_Cancel(&requests_[index]);
  }
  if (gpu_is_stuck) keep_until_exit(room_.slice(0, room_.size()));
  leave_transfers(requests_, std::move(room_));
}

void ChunkedExchange::exchange(const char* call, std::span<const ConstView> sent,
                               std::span<const View> received, Stream stream) {
  open_channels(sent, received);
  for (Channel& channel : channels_) {
    if (!channel.sends()) post(channel);
  }
  auto last_news = std::chrono::steady_clock::now();
  while (unfinished_ > 0) {
    // Taken first, so that a process that was held up looks once more before it blames its peers.
    const Seconds quiet = std::chrono::steady_clock::now() - last_news;
    if (copy_pieces(stream) || collect_transfers(call)) {
      last_news = std::chrono::steady_clock::now();
    } else if (quiet > timeout_) {
      time_out(call);
    } else {
      pause_after(quiet);
    }
  }
}

void ChunkedExchange::open_channels(std::span<const ConstView> sent, std::span<const View> received) {
  const int ranks = comm_.ranks();
  channels_.clear();
  for (int tag = 0; tag < channels_per_message_; ++tag) {
    const std::int64_t first = tag * piece_bytes_;
    // Each rank begins with another peer, so that they do not all crowd one link.
    for (int distance = 1; distance < ranks; ++distance) {
      const int peer = (comm_.rank() + distance) % ranks;
      if (first < sent[peer].size) channels_.push_back({peer, tag, sent[peer], {}, first});
      if (first < received[peer].size) channels_.push_back({peer, tag, {}, received[peer], first});
    }
  }
  const auto first_piece = [&](const Channel& channel) {
    return std::min(piece_bytes_, channel.message_bytes() - channel.next);
  };
  std::int64_t bytes = 0;
  for (const Channel& channel : channels_) bytes += first_piece(channel);
  reserve(static_cast<std::size_t>(bytes));
  std::int64_t offset = 0;
  for (Channel& channel : channels_) {
    channel.piece = room_.view().slice(offset, first_piece(channel));
    offset += channel.piece.size;
  }
  unfinished_ = channels_.size();
}

/// A GPU copies in batches. One has ended when the stream is idle, and MPI is driven meanwhile.
bool ChunkedExchange::copy_pieces(Stream stream) {
  if (gpu_is_copying_) {
    if (!gpu::is_idle(device_, stream)) return false;
    gpu_is_copying_ = false;
    for (Channel& channel : channels_) {
      if (channel.state == Channel::State::copying) after_copy(channel);
    }
    return true;
  }
  bool copied = false;
  for (Channel& channel : channels_) {
    if (channel.state != Channel::State::due_to_copy) continue;
    if (channel.sends()) {
      copy(channel.sent.slice(channel.next, channel.piece.size), channel.piece, stream);
    } else {
      copy(channel.piece, channel.received.slice(channel.next, channel.piece.size), stream);
    }
    channel.state = Channel::State::copying;
    if (!device_.is_cuda()) after_copy(channel);
    copied = true;
  }
  gpu_is_copying_ = copied && device_.is_cuda();
  return copied;
}

void ChunkedExchange::after_copy(Channel& channel) {
  if (channel.sends() || advance(channel)) post(channel);
}

void ChunkedExchange::post(Channel& channel) {
  MPI_Request* const request = &requests_[static_cast<std::size_t>(&channel - channels_.data())];
  const auto count = static_cast<int>(channel.piece.size);
  if (channel.sends()) {
    check_mpi(MPI_Isend(channel.piece.data, count, MPI_BYTE, channel.peer, channel.tag, comm_.get(), request),
              "MPI_Isend");
  } else {
    check_mpi(MPI_Irecv(channel.piece.data, count, MPI_BYTE, channel.peer, channel.tag, comm_.get(), request),
              "MPI_Irecv");
  }
  channel.state = Channel::State::on_wire;
}

bool ChunkedExchange::advance(Channel& channel) {
  channel.next += channels_per_message_ * piece_bytes_;
  if (channel.next >= channel.message_bytes()) {
    channel.state = Channel::State::finished;
    --unfinished_;
    return false;
  }
  channel.piece.size = std::min(piece_bytes_, channel.message_bytes() - channel.next);
  return true;
}

bool ChunkedExchange::collect_transfers(const char* call) {
  // Data moves only inside MPI, a few fragments a call, so one call between pauses would throttle it.
  constexpr int tests_between_pauses = 16;
  int count = 0;
  for (int test = 0; test < tests_between_pauses && count == 0; ++test) {
    count = test_some(std::span(requests_).first(channels_.size()), completed_, statuses_);
  }
  for (int index = 0; index < count; ++index) {
    Channel& channel = channels_[completed_[index]];
    const int error = statuses_[index].MPI_ERROR;
    if (!channel.sends() && has_other_size(statuses_[index], error, channel.piece.size)) {
      fail(ErrorCode::mismatch, "rank ", comm_.rank(), " expected ", channel.received.size,
           " bytes from rank ", channel.peer, " in ", call, ", which sent another number");
    }
    if (error != MPI_SUCCESS) check_mpi(error, concat(call, " with rank ", channel.peer).c_str());
    if (!channel.sends() || advance(channel)) channel.state = Channel::State::due_to_copy;
  }
  return count > 0;
}

void ChunkedExchange::time_out(const char* call) const {
  std::vector<int> silent;
  for (const Channel& channel : channels_) {
    if (channel.state == Channel::State::on_wire) silent.push_back(channel.peer);
  }
  const std::string awaited = gpu_is_copying_ ? "work on " + name_of(device_) : list_ranks(silent);
  fail(ErrorCode::timeout, "rank ", comm_.rank(), " of ", comm_.ranks(), " waited ", timeout_.count(),
       " s for ", awaited, " in ", call);
}

}  // namespace gradwire::comm
