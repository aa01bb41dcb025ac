#pragma once

#include <span>
#include <vector>

#include "comm/mpi/communicator.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::comm {

/// What MPI is given in one call.
struct Pieces {
  std::int64_t bytes = 0;  ///< At most.
  bool on_gpu = false;     ///< Otherwise they lie in host memory, which is pinned for a GPU's messages.
};

/// Carries a message to and from every peer at once, a piece at a time. MPI sees only memory that this class
/// owns. So counts fit an int, and a transfer that timed out never touches the caller's memory.
///
/// Each message is dealt over a few channels, which have a tag and room for one piece each. While one channel
/// copies, the others keep the wire busy. A channel needs to know nothing but the size of its own message.
class ChunkedExchange {
 public:
  /// The messages lie on `device`. All ranks give the same `pieces.bytes`.
  ChunkedExchange(const MpiCommunicator& comm, Device device, Pieces pieces, Seconds timeout);

  /// Makes room for exchanges that send and receive up to `bytes` in all.
  void reserve(std::size_t bytes);

  /// Transport::all_to_all for views of bytes, complete on return. It ignores this rank's own entries. Errors
  /// name `call`.
  void exchange(const char* call, std::span<const ConstView> sent, std::span<const View> received,
                Stream stream);

  /// After an error. The room lasts as long as MPI may use it, and for good if freeing it could hang.
  void abandon(bool gpu_is_stuck);

  [[nodiscard]] bool gpu_is_copying() const { return gpu_is_copying_; }

 private:
  struct Channel {
    enum class State : std::uint8_t { due_to_copy, copying, on_wire, finished };

    int peer = 0;
    int tag = 0;
    ConstView sent;  ///< One of the two is empty.
    View received;
    std::int64_t next = 0;  ///< Where the present piece starts in the message.
    View piece{};           ///< Its place in the room.
    State state = State::due_to_copy;

    [[nodiscard]] bool sends() const { return sent.size > 0; }
    [[nodiscard]] std::int64_t message_bytes() const { return sent.size + received.size; }
  };

  void open_channels(std::span<const ConstView> sent, std::span<const View> received);
  /// These two tell whether anything has happened.
  bool copy_pieces(Stream stream);
  bool collect_transfers(const char* call);
  void after_copy(Channel& channel);
  void post(Channel& channel);
  /// Moves on to the channel's next piece, or finishes the channel and returns false.
  bool advance(Channel& channel);
  [[noreturn]] void time_out(const char* call) const;

  const MpiCommunicator& comm_;
  Device device_;
  std::int64_t piece_bytes_;
  int channels_per_message_;
  Seconds timeout_;
  bool room_on_gpu_;
  Buffer room_;
  std::vector<Channel> channels_;
  std::vector<MPI_Request> requests_;  ///< One for each channel.
  std::vector<int> completed_;
  std::vector<MPI_Status> statuses_;
  std::size_t unfinished_ = 0;
  bool gpu_is_copying_ = false;
};

}  // namespace gradwire::comm
