#include "comm/mpi/courier.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "comm/keep.hpp"
#include "core/fail.hpp"
#include "core/rank_groups.hpp"
#include "core/streams.hpp"

namespace gradwire::comm {
namespace {

/// With many peers, their messages fill the wire together.
int lanes_per_message(int ranks) { return std::clamp(32 / std::max(ranks - 1, 1), 2, 16); }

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

Courier::Courier(const MpiCommunicator& comm, Device device, Pieces pieces, Seconds timeout)
    : comm_(comm),
      device_(device),
      piece_bytes_(pieces.bytes),
      lanes_per_message_(lanes_per_message(comm.ranks())),
      timeout_(timeout),
      room_on_gpu_(pieces.on_gpu),
      requests_(2 * static_cast<std::size_t>(comm.ranks() - 1) * lanes_per_message_, MPI_REQUEST_NULL),
      completed_(requests_.size()),
      statuses_(requests_.size()) {
  lanes_.reserve(requests_.size());
}

void Courier::reserve(std::size_t bytes) {
  const std::size_t most = requests_.size() * static_cast<std::size_t>(piece_bytes_);
  const auto room = static_cast<std::int64_t>(std::min(bytes, most));
  if (room <= room_.size()) return;
  room_ = room_on_gpu_ ? Buffer(device_, DType::uint8, room) : Buffer::on_host(device_, DType::uint8, room);
}

void Courier::abandon() { keep_until_exit(std::move(room_)); }

void Courier::exchange(const char* call, std::span<const ConstView> sent, std::span<const View> received,
                       Stream stream) {
  open_lanes(sent, received);
  for (Lane& lane : lanes_) {
    if (!lane.sends()) post(lane);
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

void Courier::open_lanes(std::span<const ConstView> sent, std::span<const View> received) {
  const int ranks = comm_.ranks();
  lanes_.clear();
  for (int tag = 0; tag < lanes_per_message_; ++tag) {
    const std::int64_t first = tag * piece_bytes_;
    // Each rank begins with another peer, so that they do not all crowd one link.
    for (int distance = 1; distance < ranks; ++distance) {
      const int peer = (comm_.rank() + distance) % ranks;
      if (first < sent[peer].size) lanes_.push_back({peer, tag, sent[peer], {}, first});
      if (first < received[peer].size) lanes_.push_back({peer, tag, {}, received[peer], first});
    }
  }
  const auto first_piece = [&](const Lane& lane) {
    return std::min(piece_bytes_, lane.message_bytes() - lane.next);
  };
  std::int64_t bytes = 0;
  for (const Lane& lane : lanes_) bytes += first_piece(lane);
  reserve(static_cast<std::size_t>(bytes));
  std::int64_t offset = 0;
  for (Lane& lane : lanes_) {
    lane.piece = room_.view().slice(offset, first_piece(lane));
    offset += lane.piece.size;
  }
  unfinished_ = lanes_.size();
}

/// A GPU copies in batches. One has ended when the stream is idle, and MPI is driven meanwhile.
bool Courier::copy_pieces(Stream stream) {
  if (gpu_is_copying_) {
    if (!gpu::is_idle(device_, stream)) return false;
    gpu_is_copying_ = false;
    for (Lane& lane : lanes_) {
      if (lane.state == Lane::State::copying) after_copy(lane);
    }
    return true;
  }
  bool copied = false;
  for (Lane& lane : lanes_) {
    if (lane.state != Lane::State::due_to_copy) continue;
    if (lane.sends()) {
      copy(lane.sent.slice(lane.next, lane.piece.size), lane.piece, stream);
    } else {
      copy(lane.piece, lane.received.slice(lane.next, lane.piece.size), stream);
    }
    lane.state = Lane::State::copying;
    if (!device_.is_cuda()) after_copy(lane);
    copied = true;
  }
  gpu_is_copying_ = copied && device_.is_cuda();
  return copied;
}

void Courier::after_copy(Lane& lane) {
  if (lane.sends() || advance(lane)) post(lane);
}

void Courier::post(Lane& lane) {
  MPI_Request* const request = &requests_[static_cast<std::size_t>(&lane - lanes_.data())];
  const auto count = static_cast<int>(lane.piece.size);
  if (lane.sends()) {
    check_mpi(MPI_Isend(lane.piece.data, count, MPI_BYTE, lane.peer, lane.tag, comm_.get(), request),
              "MPI_Isend");
  } else {
    check_mpi(MPI_Irecv(lane.piece.data, count, MPI_BYTE, lane.peer, lane.tag, comm_.get(), request),
              "MPI_Irecv");
  }
  lane.state = Lane::State::on_wire;
}

bool Courier::advance(Lane& lane) {
  lane.next += lanes_per_message_ * piece_bytes_;
  if (lane.next >= lane.message_bytes()) {
    lane.state = Lane::State::finished;
    --unfinished_;
    return false;
  }
  lane.piece.size = std::min(piece_bytes_, lane.message_bytes() - lane.next);
  return true;
}

bool Courier::collect_transfers(const char* call) {
  // Data moves only inside MPI, a few fragments a call, so one call between pauses would throttle it.
  constexpr int tests_between_pauses = 16;
  int count = 0;
  for (int test = 0; test < tests_between_pauses && count == 0; ++test) {
    count = test_some(std::span(requests_).first(lanes_.size()), completed_, statuses_);
  }
  for (int index = 0; index < count; ++index) {
    Lane& lane = lanes_[completed_[index]];
    const int error = statuses_[index].MPI_ERROR;
    if (!lane.sends() && has_other_size(statuses_[index], error, lane.piece.size)) {
      fail(ErrorCode::mismatch, "rank ", comm_.rank(), " expected ", lane.received.size, " bytes from rank ",
           lane.peer, " in ", call, ", which sent another number");
    }
    if (error != MPI_SUCCESS) check_mpi(error, concat(call, " with rank ", lane.peer).c_str());
    if (!lane.sends() || advance(lane)) lane.state = Lane::State::due_to_copy;
  }
  return count > 0;
}

void Courier::time_out(const char* call) const {
  std::vector<int> silent;
  for (const Lane& lane : lanes_) {
    if (lane.state == Lane::State::on_wire) silent.push_back(lane.peer);
  }
  const std::string awaited = gpu_is_copying_ ? "work on " + name_of(device_) : list_ranks(silent);
  fail(ErrorCode::timeout, "rank ", comm_.rank(), " of ", comm_.ranks(), " waited ", timeout_.count(),
       " s for ", awaited, " in ", call);
}

}  // namespace gradwire::comm
